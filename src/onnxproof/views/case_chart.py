"""Lays out error against limit: a row for each case, worst first, and a mark for each measurement.

The axis is error over limit, so that outputs with different limits share one line that none may cross.
"""

from dataclasses import dataclass

from onnxproof.core.report import CaseResult, Measurement, Report, Status
from onnxproof.views.log_scale import LogScale

# SVG paths around the origin: circle, diamond, triangle, square, triangle on its tip.
_SHAPES = (
    "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "M0-5.5 5.5 0 0 5.5-5.5 0z",
    "M0-5 5 4H-5z",
    "M-4-4H4V4H-4z",
    "M0 5 5-4H-5z",
)
_OTHER_SHAPE = "M-1-5H1V5H-1z"
_RANKS: dict[Status, int] = {"crashed": 0, "differed": 0, "agreed": 1, "no_evidence": 2, "rejected": 2}


@dataclass(frozen=True)
class Mark:
    measurement: Measurement
    series: str
    shape: str
    x: float


@dataclass(frozen=True)
class CaseRow:
    """`marks` are worst first."""

    case: CaseResult
    marks: list[Mark]
    figure: str


@dataclass(frozen=True)
class CaseChart:
    rows: list[CaseRow]
    legend: dict[str, str]
    ticks: dict[int, float]
    limit_x: float


def case_chart(report: Report) -> CaseChart:
    measurements = sorted((each for case in report.cases for each in case.measurements), key=_worst_first)
    scale = LogScale.around([0.1, 10, *(each.ratio for each in measurements)])
    varying = [name for name in ("route", "runtime") if len({getattr(each, name) for each in measurements}) > 1]

    def series(measurement: Measurement) -> str:
        return " · ".join(filter(None, [measurement.output, *(getattr(measurement, name) for name in varying)]))

    names = list(dict.fromkeys(map(series, measurements)))
    legend = dict(zip(names, _SHAPES, strict=False))
    rows = []
    for case in sorted(report.cases, key=_worst_case_first):
        marks = [
            Mark(each, series(each), legend.get(series(each), _OTHER_SHAPE), scale.percent(each.ratio))
            for each in sorted(case.measurements, key=_worst_first)
        ]
        rows.append(CaseRow(case, marks, _figure(case, marks)))
    if others := len(names) - len(legend):
        legend[f"{others} more"] = _OTHER_SHAPE
    return CaseChart(rows, legend, scale.ticks(), scale.percent(1))


def _worst_first(measurement: Measurement) -> tuple[bool, float]:
    return measurement.agrees, -measurement.ratio


def _worst_case_first(case: CaseResult) -> tuple[int, tuple[bool, float]]:
    return _RANKS[case.status], min(map(_worst_first, case.measurements), default=(False, -float("inf")))


def _figure(case: CaseResult, marks: list[Mark]) -> str:
    """The worst ratio, or the status where that number would not tell what happened."""
    if marks and case.status == ("agreed" if marks[0].measurement.agrees else "differed"):
        ratio = marks[0].measurement.ratio
        if 100 <= ratio < 1e6:
            return f"{ratio:,.0f}\N{MULTIPLICATION SIGN}"
        if ratio < float("inf"):
            return f"{ratio:.{3 if 0.9 < ratio < 100 else 2}g}\N{MULTIPLICATION SIGN}"
    return case.status.replace("_", " ")
