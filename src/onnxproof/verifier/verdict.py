"""Collects what each case showed, and reaches the verdict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxproof.core.case import Case
from onnxproof.core.report import CaseResult, Check, Finding, Measurement, Obstacle, Status, Untested, worst_first
from onnxproof.core.signature import Output, Signature
from onnxproof.processes.messages import LimitReachedError
from onnxproof.verifier.rules.rule import Conclusion, Doubt, Judgement

_WORST_FIRST: tuple[Status, ...] = ("crashed", "differed", "rejected", "no_evidence", "agreed")


UNVERIFIED = Check(
    verdict="unverified",
    reason="The export was not verified.",
    untested=(Untested(what="everything", why="--no-verify was given"),),
)


def decide(
    findings: Iterable[Finding], obstacles: Iterable[tuple[Obstacle, str]], pass_reason: str = "", **evidence: Any
) -> Check:
    """The one place where a verdict is reached: any finding fails, and any obstacle leaves it open."""
    if ordered := worst_first(findings):
        return Check(verdict="fail", reason=ordered[0].message, findings=ordered, **evidence)
    for cause, reason in obstacles:
        return Check(verdict="inconclusive", reason=reason, obstacle=cause, **evidence)
    return Check(verdict="pass", reason=pass_reason, **evidence)


def amended(check: Check, findings: Sequence[Finding] = (), obstacles: Sequence[tuple[Obstacle, str]] = ()) -> Check:
    """The check with more evidence, which can only make its verdict worse."""
    if not (findings or obstacles):
        return check
    earlier = [(check.obstacle, check.reason)] if check.obstacle else []
    decided = decide([*findings, *check.findings], [*earlier, *obstacles])
    return check.model_copy(
        update={name: getattr(decided, name) for name in ("verdict", "reason", "findings", "obstacle")}
    )


def failed_before_running(findings: Sequence[Finding], notes: Iterable[str] = ()) -> Check:
    untested = Untested(what="every case", why="the graph cannot be run as the original is")
    assert findings, "without one, this would be a pass"
    return decide(findings, (), untested=(untested,), notes=tuple(notes))


def stopped(error: LimitReachedError) -> Check:
    cause = "the runtime reached a limit" if error.resource == "runtime" else f"the run was out of {error.resource}"
    untested = Untested(what="every case", why=f"{cause} before they began")
    return decide((), [(error.resource, str(error))], untested=(untested,))


@dataclass
class _Entry:
    case: Case
    status: Status = "agreed"
    doubt: Doubt | None = None
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def detail(self) -> str | None:
        return self.doubt.cause + self.doubt.detail if self.doubt else None


@dataclass
class Tally:
    """The evidence of one check so far. `obstacles` are reasons why no pass is possible, such as a random original."""

    signature: Signature
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    obstacles: list[tuple[Obstacle, str]] = field(default_factory=list)
    judged: list[tuple[Case, Output, Judgement]] = field(default_factory=list)
    _entries: dict[str, _Entry] = field(default_factory=dict)
    _faults: list[tuple[Finding, float]] = field(default_factory=list)

    def mark(self, case: Case, status: Status, why: Doubt | None = None) -> None:
        entry = self._entries.setdefault(case.name, _Entry(case))
        if _WORST_FIRST.index(status) < _WORST_FIRST.index(entry.status):
            entry.status, entry.doubt = status, why

    def add_finding(self, finding: Finding, case: Case | None = None, severity: float = 0.0) -> None:
        self._faults.append((finding, severity))
        if case:
            self.mark(case, "crashed" if finding.kind == "crash" else "differed", Doubt(finding.message))

    def add(self, case: Case, output: Output, judgement: Judgement) -> None:
        self.judged.append((case, output, judgement))
        measurement, remark = judgement.measurement, judgement.remark
        if isinstance(remark, str) and remark not in self.notes:
            self.notes.append(remark)
        elif isinstance(remark, Untested) and remark not in self.untested:
            self.untested.append(remark)
        if judgement.finding:
            self.add_finding(judgement.finding, case, measurement.ratio if measurement else 0.0)
        else:
            self.mark(case, "no_evidence" if judgement.doubt else "agreed", judgement.doubt)
        if measurement:
            self._entries[case.name].measurements.append(measurement)

    def findings(self) -> list[Finding]:
        """One for each kind of fault in each output, worst first."""
        groups: dict[tuple[object, ...], list[Finding]] = {}
        for finding in worst_first(finding for finding, _ in sorted(self._faults, key=lambda fault: -fault[1])):
            key = (finding.kind, finding.output, finding.route, finding.runtime) if finding.case else (finding.message,)
            groups.setdefault(key, []).append(finding)
        return [
            group[0].model_copy(update={"cases": tuple(each.case for each in group if each.case)})
            for group in groups.values()
        ]

    def check(
        self, findings: Iterable[Finding], conclusion: Conclusion, essential: Iterable[Case], required: set[str]
    ) -> Check:
        """`required` names the user's own cases, each of which must give evidence."""
        gaps = [conclusion.obstacle, *self._gaps({case.name for case in essential}, required)]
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
        return decide(
            findings,
            [*self.obstacles, *(("evidence", gap) for gap in gaps if gap)],
            conclusion.pass_reason or f"All {len(self._agreed())} cases that count agree with the original.",
            cases=cases,
            agreement=conclusion.agreement,
            neighbours=conclusion.neighbours,
            untested=(*self.untested, *self._uncounted(), *conclusion.untested),
            notes=tuple(self.notes),
        )

    def _agreed(self) -> list[Case]:
        return [entry.case for entry in self._entries.values() if entry.status == "agreed"]

    def _uncounted(self) -> list[Untested]:
        by_cause: dict[str, list[str]] = {}
        for name, entry in self._entries.items():
            if entry.doubt and entry.status in ("rejected", "no_evidence"):
                by_cause.setdefault(entry.doubt.cause, []).append(name)
        return [Untested(what=", ".join(names), why=why) for why, names in by_cause.items()]

    def _gaps(self, essential: set[str], required: set[str]) -> Iterator[str]:
        """What keeps agreement from being a pass."""
        agreed = self._agreed()
        left_out = [entry for name, entry in self._entries.items() if name in essential and entry.status != "agreed"]
        if not agreed or 2 * len(left_out) > len(essential):
            cause = f": {left_out[0].detail}" if left_out else ""
            yield f"Only {len(essential) - len(left_out)} of the {len(essential)} essential cases gave evidence{cause}."
        if idle := min(required - {case.name for case in agreed}, default=None):
            detail = self._entries[idle].detail if idle in self._entries else "it did not run"
            yield f"Your case {idle} gave no evidence: {detail}. Correct it, or leave it out."
        if media := self.signature.media:
            lost = next((entry for entry in left_out if self.signature.has_media(entry.case)), None)
            if lost or not any(map(self.signature.has_media, agreed)):
                cause = f": in {lost.case.name}, {lost.detail}" if lost else ""
                yield f"The cases with {media.noun} gave too little evidence{cause}."
        exercised = {output.name for _, output, each in self.judged if each.measurement and not each.blank}
        if blank := [each.name for each in self.signature.outputs if each.name not in exercised]:
            yield f"The original's {blank[0]} is zero in every case, so agreement shows nothing."
        sizes = [self.signature.sizes_of(case.shapes) for case in agreed]
        for name in self.signature.dynamic_axes:
            if len({each.get(name) for each in sizes}) < 2:
                yield f"The dynamic axis {name} could be tried at one size only. --no-dynamic-axes exports that size."
        if self.signature.decoding and self.signature.decoding.cached and not any(len(c.steps) > 1 for c in agreed):
            yield "No case that decodes on the cache gave evidence."
