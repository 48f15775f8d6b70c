"""Finds by trial which sizes a module takes along an axis, so that the cases are not spent on others."""

from collections.abc import Callable
from dataclasses import replace

from onnxproof.core.signature import Axis, Landmark

_MOST_STEPS_TRIED = 12
_LARGEST_LANDMARK = 2048


def with_limits(axis: Axis, accepts: Callable[[int], bool]) -> Axis | None:
    """None if the module takes no size near the usual one."""
    size = axis.size
    steps = [step for step in range(1, size + 1) if size % step == 0][:_MOST_STEPS_TRIED]
    # Two sizes in a row, since a strided module may take a single neighbour by luck.
    runs = [(step, [size + way * step, size + 2 * way * step]) for step in steps for way in (1, -1)]
    runs += [(step, near[:1]) for step, near in runs]
    step = next((step for step, near in runs if all(axis.admits(each) and accepts(each) for each in near)), None)
    if step is None:
        return None
    axis = replace(axis, multiple=step)
    minimum = _furthest(size, axis.nearest(1), step, accepts)
    reach = axis.nearest(size * 4 + 3 if size <= 1000 else size * 2 + 37)  # of the essential cases
    largest = _furthest(size, reach, step, accepts)
    maximum = axis.maximum if largest == reach else largest
    at_limit = maximum and maximum <= _LARGEST_LANDMARK
    landmarks = (Landmark(maximum, "limit", "the largest size"),) if maximum and at_limit else ()
    return replace(axis, minimum=minimum, maximum=maximum, landmarks=landmarks)


def _furthest(accepted: int, goal: int, step: int, accepts: Callable[[int], bool]) -> int:
    if goal == accepted or accepts(goal):
        return goal
    while abs(goal - accepted) > step:
        middle = (accepted + goal) // step // 2 * step
        accepted, goal = (middle, goal) if accepts(middle) else (accepted, middle)
    return accepted
