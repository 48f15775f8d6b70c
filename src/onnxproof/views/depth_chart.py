"""Lays out the error along the model's depth. Coordinates are percentages, from the top left."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxproof.core.report import ModuleError, Report
from onnxproof.views.log_scale import LogScale


@dataclass(frozen=True)
class Point:
    """A module. `y` is the place of its own error, if that was measured."""

    module: ModuleError
    x: float
    y: float | None
    beyond_limit: bool


@dataclass(frozen=True)
class DepthChart:
    """`error_path` and `limit_path` are SVG paths."""

    points: list[Point]
    culprit: Point | None
    error_path: str
    limit_path: str
    ticks: dict[int, float]


def depth_chart(report: Report) -> DepthChart | None:
    modules = report.depth
    if not modules:
        return None
    scale = LogScale.around(value for each in modules for value in (each.error, each.own_error, each.limit))

    def height(value: float | None) -> float | None:
        return None if value is None else round(100 - scale.percent(value), 2)

    points = [
        Point(each, round(100 * (index + 0.5) / len(modules), 2), height(each.own_error), _beyond_limit(each))
        for index, each in enumerate(modules)
    ]
    named = [point for point in points if report.findings and point.module.module == report.findings[0].module]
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
