"""How long the graphs take for one case."""

from statistics import median
from time import perf_counter

from onnxproof.core.case import Case
from onnxproof.graphs.pipeline import Pipeline
from onnxproof.graphs.routes import Route

_FEWEST_RUNS, _MOST_RUNS = 3, 15
_ENOUGH_SECONDS = 1.0


def median_milliseconds(pipeline: Pipeline, route: Route, case: Case) -> float:
    """After a run that warms up. `case` must be fresh, or an encoder's result would be remembered."""
    pipeline.open(route)
    list(pipeline.run(case))
    seconds: list[float] = []
    while len(seconds) < (_MOST_RUNS if sum(seconds) < _ENOUGH_SECONDS else _FEWEST_RUNS):
        start = perf_counter()
        list(pipeline.run(case))
        seconds.append(perf_counter() - start)
    return round(1000 * median(seconds), 3)
