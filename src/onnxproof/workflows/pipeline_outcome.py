"""One outcome from those of a pipeline's networks, with everything named as in `unet/out_sample`."""

from collections.abc import Mapping

from onnxproof.core.report import ERRORS, CaseResult, ExportRecord, Finding, Untested, Verdict
from onnxproof.verifier.tally import Outcome

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "unverified", "pass")
_SLOWEST_FIRST = ("full_trace", "repeated_layers", "cached_graph")


def joined_outcome(outcomes: Mapping[str, Outcome]) -> Outcome:
    named = [_finding(part, finding) for part, outcome in outcomes.items() for finding in outcome.findings]
    findings = sorted(named, key=lambda finding: list(ERRORS).index(finding.kind))
    cases = tuple(_case(part, case) for part, outcome in outcomes.items() for case in outcome.cases)
    name, worst = min(outcomes.items(), key=lambda entry: _WORST_FIRST.index(entry[1].verdict))
    if worst.verdict == "unverified":
        return worst
    agreed = sum(case.status == "agreed" for case in cases)
    reason = findings[0].message if findings else f"{name}: {worst.reason}"
    if worst.verdict == "pass":
        reason = f"All {agreed} cases that count agree with the original, in {', '.join(outcomes)}."
    gaps: dict[tuple[str, str], list[str]] = {}
    for part, outcome in outcomes.items():
        for each in outcome.untested:
            gaps.setdefault((each.what, each.why), []).append(part)
    return Outcome(
        worst.verdict,
        reason,
        findings=tuple(findings),
        cases=cases,
        untested=tuple(Untested(what=f"{', '.join(parts)}: {what}", why=why) for (what, why), parts in gaps.items()),
        notes=tuple(f"{part}: {note}" for part, outcome in outcomes.items() for note in outcome.notes),
    )


def joined_record(records: Mapping[str, ExportRecord]) -> ExportRecord:
    routes = {record.route for record in records.values()}
    return ExportRecord(
        route=next((route for route in _SLOWEST_FIRST if route in routes), min(routes)),
        repeated=tuple(f"{part}/{stack}" for part, record in records.items() for stack in record.repeated),
        opset=max(record.opset for record in records.values()),
        dynamic_axes=tuple(f"{part}/{axis}" for part, record in records.items() for axis in record.dynamic_axes),
    )


def _finding(part: str, finding: Finding) -> Finding:
    places = {key: f"{part}/{value}" for key in ("case", "output", "route") if (value := getattr(finding, key))}
    cases = tuple(f"{part}/{case}" for case in finding.cases)
    return finding.model_copy(update={**places, "cases": cases, "message": f"{part}: {finding.message}"})


def _case(part: str, case: CaseResult) -> CaseResult:
    measurements = tuple(
        each.model_copy(update={"output": f"{part}/{each.output}", "route": f"{part}/{each.route}"})
        for each in case.measurements
    )
    return case.model_copy(update={"name": f"{part}/{case.name}", "measurements": measurements})
