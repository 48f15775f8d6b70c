"""A report's facts as labelled lines and its figures as tables, worded once for every format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from onnxproof.core.report import (
    EXIT_CODES,
    Agreement,
    CaseResult,
    Check,
    FaultStage,
    Finding,
    JobResult,
    Measurement,
    Obstacle,
    Report,
    Status,
    Summary,
    Timing,
)
from onnxproof.core.text import some_of

Facts = dict[str, str]

_STAGES: dict[FaultStage, str] = {
    "capture": "tracing the original",
    "translation": "writing it as ONNX",
    "optimization": "the runtime's rewriting of the graph",
    "runtime": "the runtime's execution of the graph",
}
_NAMES_SHOWN = 4
_LONGEST_TEXT = 100
# `shapes_only`: no value was compared. `pooled`: a sample with no fault of its own, in a pool that misses a limit.
CaseState = Status | Literal["shapes_only", "pooled"]

_METRICS = {"top1": "top-1", "kl": "KL"}
_UPPER_LIMITS = ("kl", "error", "unequal values")
_OBSTACLES: dict[Obstacle | None, str] = {"memory": "memory limit", "time": "time limit", "runtime": "runtime limit"}
_NUMERIC = frozenset({"Value", "Worst error", "Limit", "Cases that agree", "Size", "Latency"})


def diagnosis(finding: Finding) -> Facts:
    """Where the fault is, and why. Empty for a finding that was not diagnosed."""
    facts = {
        "Graph": finding.graph if finding.case else None,
        "Where": finding.module,
        "Nodes": some_of(finding.nodes, _NAMES_SHOWN),
        "Stage": finding.stage and f"{finding.stage} ({_STAGES[finding.stage]})",
        "Cause": finding.cause,
        "When": finding.condition,
        "Smallest case": finding.smallest_case,
    }
    return _known(facts)


def details(finding: Finding) -> Facts:
    """The diagnosis, and where the fault showed."""
    place = {"Output": finding.output, "Graph": finding.route, "Runtime": finding.runtime, "Step": finding.step}
    cases = some_of(finding.cases, _NAMES_SHOWN) or finding.case
    return diagnosis(finding) | _known({**place, "Cases": cases})


def subject(report: Report) -> Facts:
    model, export = report.model, report.export
    facts = {"Original": model.reference, "Commit": model.commit, "Folder": report.folder}
    if export:
        facts |= {
            "Export": f"opset {export.opset}, {export.route.replace('_', ' ')}"
            + (" by TorchScript" if export.tracer == "torchscript" else ""),
            "Repeated": "; ".join(export.repeated),
            "Fused": ", ".join(f"{count} {kind}" for kind, count in export.fusion.operators.items())
            if export.fusion
            else None,
            "Dynamic axes": ", ".join(export.dynamic_axes),
        }
    return _known(facts)


def settings(values: Mapping[str, object]) -> Facts:
    """A report's `options` or `environment`, with nested values on one line."""
    return _known({name: _flat(value) for name, value in values.items() if value is not None})


def kind_of_model(report: Report) -> str:
    return f"{report.model.library}, {report.model.task or report.model.framework}"


def jobs_worst_first(summary: Summary) -> list[JobResult]:
    return sorted(summary.jobs, key=lambda job: list(EXIT_CODES).index(job.verdict))


def tally(summary: Summary) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in summary.counts.items())
    reused = sum(job.reused for job in summary.jobs)
    return f"{counts} ({reused} reused from an earlier run)." if reused else f"{counts}."


def shortened(text: str) -> str:
    """`text`, cut at a space if it is long."""
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT].rsplit(" ", 1)[0] + " ..."


def first_entries(entries: list[str], limit: int) -> list[str]:
    """The head of a list, and an entry that counts the rest."""
    return [*entries[:limit], f"and {len(entries) - limit} more"] if len(entries) > limit else entries


def _flat(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_flat(each)}" for name, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        return ("; " if any(isinstance(each, Mapping) for each in value) else ", ").join(map(_flat, value))
    return str(value)


def _known(facts: Mapping[str, object]) -> Facts:
    return {label: str(value) for label, value in facts.items() if value not in (None, "")}


@dataclass(frozen=True)
class Row:
    """The text of each cell by its column's title. The first names the row."""

    cells: dict[str, str]
    failed: bool


def columns(rows: Sequence[Row]) -> dict[str, bool]:
    """Each title, and whether its column holds numbers."""
    return {title: title in _NUMERIC for row in rows for title in row.cells}


@dataclass(frozen=True)
class _Figure:
    """A number and its limit, from one case or from the pool of samples."""

    output: str
    metric: str
    value: float
    limit: float

    @property
    def is_within(self) -> bool:
        return self.value <= self.limit if self.metric in _UPPER_LIMITS else self.value >= self.limit

    @property
    def share(self) -> float:
        """How much of the room between a perfect result and the limit is used."""
        used, room = (self.value, self.limit) if self.metric in _UPPER_LIMITS else (1 - self.value, 1 - self.limit)
        if room and math.isfinite(used):
            return used / room
        return 0 if self.is_within else math.inf

    def texts(self) -> tuple[str, str]:
        """The value and the limit, with digits enough that a miss does not read as equal."""
        for digits in range(3 if self.metric in _UPPER_LIMITS else 5, 18):
            value, limit = f"{self.value:.{digits}g}", f"{self.limit:.{digits}g}"
            if self.is_within or value != limit:
                break
        return value, limit


def case_state(check: Check, case: CaseResult) -> CaseState:
    if check.rule == "agreement" and case.status in ("agreed", "no_evidence") and not case.measurements:
        return "shapes_only"
    if case.status != "agreed" or check.rule != "agreement":
        return case.status
    return "pooled" if _missed_outputs(check) & {each.output for each in case.measurements} else "agreed"


def overview_rows(checks: Sequence[Check]) -> list[Row]:
    """A row for each check. Size and latency are left out if no check has them."""
    rows = []
    for check in checks:
        states = [case_state(check, case) for case in check.cases]
        agreeing = states.count("agreed") + states.count("pooled")
        differing = states.count("differed") + states.count("crashed")
        cells = {
            "Check": check.name,
            "Verdict": check.verdict,
            "Rule": _rule(check),
            **dict(zip(("Decided by", "Value", "Limit"), _decision(check), strict=True)),
            "Cases that agree": _count(agreeing, differing, pool_missed="pooled" in states),
        }
        if any(each.bytes for each in checks):
            cells["Size"] = f"{check.bytes / 1e6:.1f} MB" if check.bytes else "-"
        if any(each.latency_ms is not None for each in checks):
            cells["Latency"] = "-" if check.latency_ms is None else f"{check.latency_ms:.1f} ms"
        rows.append(Row(cells, failed=check.verdict == "fail"))
    return rows


def timing_lines(checks: Sequence[Check]) -> list[str]:
    """What the latencies are for: a line for each network."""
    timings = {each.network: each.timing for each in checks if each.timing}
    return [f"Latency{network and f' of {network}'} is for {timed_size(each)}." for network, each in timings.items()]


def timed_size(timing: Timing) -> str:
    size = ", ".join(f"{name} {list(shape)}" for name, shape in timing.shapes.items())
    if not timing.steps:
        return size
    return f"{size}, as a prompt of {timing.steps[0]} and {len(timing.steps) - 1} cached steps"


def output_rows(check: Check) -> list[Row]:
    """A row for each output, with the error that came closest to its limit, or went furthest beyond."""
    measured: dict[str, list[Measurement]] = {}
    agreeing: dict[str, set[str]] = {}
    differing: dict[str, set[str]] = {}
    for finding in check.findings:  # a wrong shape or type has no measurement
        if finding.output and finding.case:
            differing.setdefault(finding.output, set()).update([finding.case, *finding.cases])
    for case in check.cases:
        for each in case.measurements:
            measured.setdefault(each.output, []).append(each)
            cases_of = agreeing if each.agrees else differing
            cases_of.setdefault(each.output, set()).add(case.name)
    blamed = set().union(*differing.values())
    broken = {
        case.name
        for case in check.cases
        if case.status == "crashed" or (case.status == "differed" and case.name not in blamed)
    }
    choices = "greedy tokens" if any(case.steps for case in check.cases) else "top choices"
    rows = []
    for output in measured | differing:
        measurements, bad = measured.get(output, []), broken | differing.get(output, set())
        worst = max(measurements, key=lambda each: (not each.agrees, each.ratio), default=None)
        pool_missed = output in _missed_outputs(check)
        cells = {
            "Output": output,
            "Worst error": number(worst.error if worst else None),
            "Limit": number(worst.limit if worst else None),
            "Cases that agree": _count(len(agreeing.get(output, set()) - bad), len(bad), pool_missed=pool_missed),
            "Agreement": _task_agreement(measurements, choices),
        }
        rows.append(Row(cells, failed=bool(bad) or pool_missed))
    return rows


def agreement_lines(check: Check) -> list[str]:
    """The pooled figures: a line for each output and route."""
    groups: dict[str, list[str]] = {}
    has_routes = len({each.route for each in check.agreement}) > 1
    neighbours = list(check.neighbours)  # in the order of the cosines, since runtimes share an output and a route
    for each in check.agreement:
        route = f" from {each.route}" if has_routes else ""
        value, limit = _pooled_figure(each).texts()
        side = "at most" if each.metric in _UPPER_LIMITS else "at least"
        bound = f"{side} {limit}" if each.agrees else f"must be {side} {limit}"
        text = f"{_METRICS.get(each.metric, each.metric)} {value} ({bound})"
        place = each.output, each.route
        if each.metric == "cosine" and neighbours and (neighbours[0].output, neighbours[0].route) == place:
            near = neighbours.pop(0)
            share = math.floor(round(100 * near.share, 6))  # nearly all must not read as all
            text += f", {share}% of the {near.nearest} nearest neighbours kept among {near.samples} samples"
        groups.setdefault(f"{each.output}{route}, {each.rows} rows", []).append(text)
    return [f"{title}: {', '.join(texts)}" for title, texts in groups.items()]


def audit_lines(check: Check) -> list[str]:
    """How much of the weights was compared, and how the float twin did."""
    lines = []
    if (weights := check.weights) and weights.values:
        share = math.floor(1000 * weights.matched / weights.values) / 1000  # nearly all must not read as all
        lines.append(f"{share:.1%} of the {weights.values:,} values of the weights were compared with the original's.")
    if check.twin:
        states = [case.status for case in check.twin.cases]
        counted = len(states) - states.count("rejected") - states.count("no_evidence")
        lines.append(
            f"With those weights put back and no quantisation, {states.count('agreed')} of {counted} cases agree "
            f"within {check.twin.precision} noise."
        )
    return lines


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value % 1 else f"{value:g}"


def _missed_outputs(check: Check) -> set[str]:
    return {each.output for each in check.agreement if not each.agrees}


def _count(agreeing: int, differing: int, *, pool_missed: bool) -> str:
    if pool_missed and not differing:  # no one case is to blame, and they do not all agree either
        return f"{agreeing} pooled"
    return f"{agreeing}/{agreeing + differing}" if agreeing or differing else "-"


def _rule(check: Check) -> str:
    if {each.rule for case in check.cases for each in case.measurements} - {"exact"} == {"user"}:
        return "atol, rtol"
    return "agreement" if check.rule == "agreement" else f"{check.precision} noise"


def _decision(check: Check) -> tuple[str, str, str]:
    """The metric that decided, its value and its limit. Only a pass is explained by a number within its limit."""
    figures = [_pooled_figure(each) for each in check.agreement] + [
        _Figure(each.output, "unequal values" if each.rule == "exact" else "error", each.error, each.limit)
        for case in check.cases
        for each in case.measurements
        if each.error is not None and each.limit is not None
    ]
    if check.verdict != "pass":
        figures = [each for each in figures if not each.is_within]
    cause = "too little evidence" if check.verdict == "inconclusive" else "-"
    if check.findings:
        worst = check.findings[0]
        cause = worst.kind.replace("_", " ")
        has_number = worst.kind in ("tolerance", "output_mismatch")
        figures = [each for each in figures if has_number and worst.output in (each.output, None)]
    elif check.obstacle in _OBSTACLES:
        cause, figures = _OBSTACLES[check.obstacle], []
    if not figures:
        return cause, "-", "-"
    figure = max(figures, key=lambda each: each.share)
    return _METRICS.get(figure.metric, figure.metric), *figure.texts()


def _pooled_figure(agreement: Agreement) -> _Figure:
    return _Figure(agreement.output, agreement.metric, agreement.value, agreement.limit)


def _task_agreement(measurements: list[Measurement], choices: str) -> str:
    def values(name: str) -> list[float]:
        return [each.task_metrics[name] for each in measurements if name in each.task_metrics]

    if total := int(sum(values("boxes"))):
        return f"matched boxes {int(sum(values('boxes_matched')))}/{total}"
    if total := int(sum(values("choices"))):
        ties = int(sum(values("near_ties")))
        tied = f" (near ties: {ties})" if ties else ""
        return f"{choices} {total - int(sum(values('choices_differing')))}/{total}{tied}"
    return f"cosine >= {min(cosines):.6f}" if (cosines := values("least_cosine")) else ""
