"""Collects what each case showed, and reaches the verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from onnxproof.core.case import Case
from onnxproof.core.precision import Precision
from onnxproof.core.report import (
    ERRORS,
    Agreement,
    CaseResult,
    Finding,
    Measurement,
    ModuleError,
    Status,
    Untested,
    VariantResult,
    Verdict,
)
from onnxproof.core.signature import Signature
from onnxproof.verifier.judge import Judgement

_WORST_FIRST: tuple[Status, ...] = ("crashed", "differed", "rejected", "no_evidence", "agreed")


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str
    findings: tuple[Finding, ...] = ()
    cases: tuple[CaseResult, ...] = ()
    untested: tuple[Untested, ...] = ()
    notes: tuple[str, ...] = ()
    depth: tuple[ModuleError, ...] = ()
    precision: Precision = "fp32"
    agreement: tuple[Agreement, ...] = ()
    variants: tuple[VariantResult, ...] = ()


@dataclass
class _Entry:
    case: Case
    status: Status = "agreed"
    detail: str | None = None
    measurements: list[Measurement] = field(default_factory=list)


@dataclass
class Tally:
    """`obstacle` is a reason why no pass is possible, such as a random original."""

    signature: Signature
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    obstacle: str | None = None
    required: set[str] = field(default_factory=set)  # the user's own cases
    _entries: dict[str, _Entry] = field(default_factory=dict)
    _faults: list[tuple[Finding, float]] = field(default_factory=list)
    _exercised_outputs: set[str] = field(default_factory=set)

    def mark(self, case: Case, status: Status, detail: str | None = None) -> None:
        entry = self._entries.setdefault(case.name, _Entry(case))
        if _WORST_FIRST.index(status) < _WORST_FIRST.index(entry.status):
            entry.status, entry.detail = status, detail

    def add_finding(self, finding: Finding, severity: float = 0.0) -> None:
        self._faults.append((finding, severity))

    def add(self, case: Case, judgement: Judgement) -> None:
        finding, measurement = judgement.finding, judgement.measurement
        status: Status = "differed" if finding else "no_evidence" if judgement.doubt else "agreed"
        self.mark(case, status, finding.message if finding else judgement.doubt)
        if finding:
            self.add_finding(finding, measurement.ratio if measurement else 0.0)
        if measurement:
            self._entries[case.name].measurements.append(measurement)
            if not judgement.blank:
                self._exercised_outputs.add(measurement.output)

    def findings(self) -> list[Finding]:
        """One for each kind of fault in each output, worst first."""
        groups: dict[tuple[object, ...], list[Finding]] = {}
        for finding, _ in sorted(self._faults, key=lambda fault: (list(ERRORS).index(fault[0].kind), -fault[1])):
            key = (finding.kind, finding.output, finding.route, finding.runtime) if finding.case else (finding.message,)
            groups.setdefault(key, []).append(finding)
        return [
            group[0].model_copy(update={"cases": tuple(each.case for each in group if each.case)})
            for group in groups.values()
        ]

    def outcome(self, findings: list[Finding], essential: Iterable[str]) -> Outcome:
        verdict: Verdict
        if findings:
            verdict, reason = "fail", findings[0].message
        elif obstacle := self.obstacle or self._gap(set(essential)):
            verdict, reason = "inconclusive", obstacle
        else:
            verdict, reason = "pass", f"All {len(self._agreed())} cases that count agree with the original."
        cases = tuple(
            CaseResult(
                name=name,
                shapes=entry.case.shapes,
                steps=entry.case.steps,
                status=entry.status,
                detail=entry.detail,
                measurements=tuple(entry.measurements),
            )
            for name, entry in self._entries.items()
        )
        return Outcome(verdict, reason, tuple(findings), cases, (*self.untested, *self._uncounted()), tuple(self.notes))

    def _agreed(self) -> list[Case]:
        return [entry.case for entry in self._entries.values() if entry.status == "agreed"]

    def _uncounted(self) -> list[Untested]:
        by_reason: dict[str, list[str]] = {}
        for name, entry in self._entries.items():
            if entry.status in ("rejected", "no_evidence"):
                why = (
                    "the original rejects the input"
                    if entry.status == "rejected"
                    else str(entry.detail).split(" by ")[0]
                )
                by_reason.setdefault(why, []).append(name)
        return [Untested(what=", ".join(names), why=why) for why, names in by_reason.items()]

    def _gap(self, essential: set[str]) -> str | None:
        """What keeps agreement from being a pass."""
        agreed = self._agreed()
        left_out = [entry for name, entry in self._entries.items() if name in essential and entry.status != "agreed"]
        if not agreed or 2 * len(left_out) > len(essential):
            cause = f": {left_out[0].detail}" if left_out else ""
            return (
                f"Only {len(essential) - len(left_out)} of the {len(essential)} essential cases gave evidence{cause}."
            )
        if idle := min(self.required - {case.name for case in agreed}, default=None):
            detail = self._entries[idle].detail if idle in self._entries else "it did not run"
            return f"Your case {idle} gave no evidence: {detail}. Correct it, or leave it out."
        if blank := [each.name for each in self.signature.outputs if each.name not in self._exercised_outputs]:
            return f"The original's {blank[0]} is zero in every case, so agreement shows nothing."
        sizes = [self.signature.sizes_of(case.shapes) for case in agreed]
        for name in self.signature.dynamic_axes:
            if len({each.get(name) for each in sizes}) < 2:
                return (
                    f"The dynamic axis {name} could be tried at one size only. Export with --no-dynamic-axes to fix it."
                )
        if self.signature.decoding and self.signature.decoding.cached and not any(len(c.steps) > 1 for c in agreed):
            return "No case that decodes on the cache gave evidence."
        return None
