"""Pages that need no network and no scripts, and the layout of their charts. Each page extends `base.html`."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Self

from onnxproof.core.report import CaseResult, Check, Measurement, ModuleError, Report, Summary
from onnxproof.core.text import printable
from onnxproof.views import facts
from onnxproof.views.browser import browser_lines
from onnxproof.views.compression import compression_lines
from onnxproof.views.facts import CaseState, case_state

if TYPE_CHECKING:
    from jinja2 import Environment


PAGE_MARK = "onnxproof-batch"  # tells our page from a user's file of the same name
_WORST_FIRST = ("fail", "inconclusive", "unverified", "pass")
# SVG paths around the origin: circle, diamond, triangle, square, triangle on its tip.
_SHAPES = (
    "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "M0-5.5 5.5 0 0 5.5-5.5 0z",
    "M0-5 5 4H-5z",
    "M-4-4H4V4H-4z",
    "M0 5 5-4H-5z",
)
_OTHER_SHAPE = "M-1-5H1V5H-1z"
_RANKS: dict[CaseState, int] = {"crashed": 0, "differed": 0, "pooled": 1, "agreed": 2, "shapes_only": 3}
_LAST_RANK = 4
_MOST_TICKS = 6
_MARGIN = 5  # percent at each end, which sets zero and infinity apart from the numbers


def html_text(report: Report) -> str:
    numbered = sorted(enumerate(report.checks, 1), key=lambda pair: _WORST_FIRST.index(pair[1].verdict))
    return _render_page("report.html", report=report, numbered_checks=numbered)


def summary_html(summary: Summary) -> str:
    jobs = facts.jobs_worst_first(summary)
    return _render_page("batch.html", summary=summary, jobs=jobs, tally=facts.tally(summary), mark=PAGE_MARK)


def _render_page(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # most runs write no page

    environment = Environment(
        loader=PackageLoader("onnxproof.views"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=facts.number, counted=Counter)
    environment.globals.update(lay_out_cases=case_chart, lay_out_depth=depth_chart, facts=facts)
    environment.globals.update(
        log_scale=LogScale.around, compression_lines=compression_lines, browser_lines=browser_lines
    )
    return environment


def _visible(value: object) -> object:
    """A value made printable, before it is escaped. What a macro returns has been through this already."""
    return value if hasattr(value, "__html__") else printable(str(value))


@dataclass(frozen=True)
class LogScale:
    """A logarithmic axis from 10**`low` to 10**`high`."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Iterable[float | None]) -> Self:
        powers = [math.log10(value) for value in values if value and 0 < value < math.inf] or [0]
        low = math.floor(min(powers))
        return cls(low, max(math.ceil(max(powers)), low + 1))

    def percent(self, value: float) -> float:
        """Zero is at 0, and what is not finite at 100."""
        if not 0 < value < math.inf:
            return 0 if value <= 0 else 100
        return self._percent_of_power(math.log10(value))

    def ticks(self) -> dict[int, float]:
        """Powers of ten and their places. The power 0 is among them wherever it is in range."""
        step = math.ceil((self.high - self.low + 1) / _MOST_TICKS)
        return {power: self._percent_of_power(power) for power in range(self.low, self.high + 1) if power % step == 0}

    def _percent_of_power(self, power: float) -> float:
        return round(_MARGIN + (100 - 2 * _MARGIN) * (power - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Mark:
    """One measurement in a case's row."""

    measurement: Measurement
    series: str
    shape: str
    x: float


@dataclass(frozen=True)
class CaseRow:
    """One case of the chart. `marks` are worst first."""

    case: CaseResult
    state: CaseState
    marks: list[Mark]
    figure: str


@dataclass(frozen=True)
class CaseChart:
    """A row for each case, worst first. The axis is error over limit, so all outputs share one line of the limit."""

    rows: list[CaseRow]
    legend: dict[str, str]
    ticks: dict[int, float]
    limit_x: float


def case_chart(check: Check) -> CaseChart:
    measurements = sorted((each for case in check.cases for each in case.measurements), key=_worst_first)
    scale = LogScale.around([0.1, 10, *(each.ratio for each in measurements)])
    varying = [name for name in ("route", "runtime") if len({getattr(each, name) for each in measurements}) > 1]

    def series(measurement: Measurement) -> str:
        return " · ".join(filter(None, [measurement.output, *(getattr(measurement, name) for name in varying)]))

    names = list(dict.fromkeys(map(series, measurements)))
    legend = dict(zip(names, _SHAPES, strict=False))
    rows = []
    for case in check.cases:
        marks = [
            Mark(each, series(each), legend.get(series(each), _OTHER_SHAPE), scale.percent(each.ratio))
            for each in sorted(case.measurements, key=_worst_first)
            if each.limit is not None or not each.agrees  # one that only joins a pool has no place on the axis
        ]
        state = case_state(check, case)
        rows.append(CaseRow(case, state, marks, _figure(state, marks)))
    if others := len(names) - len(legend):
        legend[f"{others} more"] = _OTHER_SHAPE
    return CaseChart(sorted(rows, key=_worst_row_first), legend, scale.ticks(), scale.percent(1))


def _worst_first(measurement: Measurement) -> tuple[bool, float]:
    return measurement.agrees, -measurement.ratio


def _worst_row_first(row: CaseRow) -> tuple[int, tuple[bool, float]]:
    return _RANKS.get(row.state, _LAST_RANK), min(map(_worst_first, row.case.measurements), default=(False, -math.inf))


def _figure(state: CaseState, marks: list[Mark]) -> str:
    """The worst ratio, or the state where that number would not tell what happened."""
    if marks and state == ("agreed" if marks[0].measurement.agrees else "differed"):
        ratio = marks[0].measurement.ratio
        if 100 <= ratio < 1e6:
            return f"{ratio:,.0f}\N{MULTIPLICATION SIGN}"
        if ratio < math.inf:
            return f"{ratio:.{3 if 0.9 < ratio < 100 else 2}g}\N{MULTIPLICATION SIGN}"
    return state.replace("_", " ")


@dataclass(frozen=True)
class Point:
    """A module. `y` is the place of its own error, if that was measured."""

    module: ModuleError
    x: float
    y: float | None
    beyond_limit: bool


@dataclass(frozen=True)
class DepthChart:
    """The error at each module, in percentages from the top left. `error_path` and `limit_path` are SVG paths."""

    points: list[Point]
    culprit: Point | None
    error_path: str
    limit_path: str
    ticks: dict[int, float]


def depth_chart(check: Check) -> DepthChart | None:
    modules = check.depth
    if not modules:
        return None
    scale = LogScale.around(value for each in modules for value in (each.error, each.own_error, each.limit))

    def height(value: float | None) -> float | None:
        return None if value is None else round(100 - scale.percent(value), 2)

    points = [
        Point(each, round(100 * (index + 0.5) / len(modules), 2), height(each.own_error), _beyond_limit(each))
        for index, each in enumerate(modules)
    ]
    named = [point for point in points if check.findings and point.module.module == check.findings[0].module]
    return DepthChart(
        points=points,
        culprit=max(named, key=lambda point: point.beyond_limit, default=None),  # a shared module runs several times
        error_path=_steps([height(each.error) for each in modules]),
        limit_path=_steps([height(each.limit) for each in modules]),
        ticks={power: round(100 - place, 2) for power, place in scale.ticks().items()},
    )


def _beyond_limit(module: ModuleError) -> bool:
    return module.own_error is not None and module.limit is not None and module.own_error > module.limit


def _steps(heights: Sequence[float | None]) -> str:
    """A level for each module, and a gap where there is no number."""
    width, path = 100 / len(heights), []
    for index, y in enumerate(heights):
        if y is not None:
            joined = index > 0 and heights[index - 1] is not None
            path.append((f"V{y}" if joined else f"M{index * width:.2f} {y}") + f"H{(index + 1) * width:.2f}")
    return "".join(path)
