"""Finds the sizes and values that a model accepts by running it, since declarations promise too much and too little."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice

import numpy as np

from onnxproof.cases.build import TooLargeError, build_case
from onnxproof.cases.probes import Probe
from onnxproof.core.case import Arrays, Case
from onnxproof.core.errors import first_line
from onnxproof.core.signature import Axis, AxisKind, Input, Landmark, Signature

KindOf = Callable[[str, Sequence[Input]], AxisKind]

_STEPS = (1, 2, 4, 8, 14, 16, 32, 64)
_MOST_GROUPS_TRIED = 64
_FLOAT_RANGES = ((-2.5, 2.5), (-1.0, 1.0), (0.1, 2.5))
_INTEGER_RANGES = ((-8, 40), (0, 40), (1, 40), (0, 9), (1, 4), (0, 1))
_MOST_STEPS_TRIED = 12
_LARGEST_LANDMARK = 2048


def last_accepted(accepts: Callable[[int], bool], accepted: int, refused: int, split: Callable[[int, int], int]) -> int:
    """Bisects for the accepted size that is nearest to a refused one, which may be the smaller or the larger.

    `split(accepted, refused)` gives the next size to try, or one of its arguments to end the search.
    """
    while (size := split(accepted, refused)) not in (accepted, refused):
        accepted, refused = (size, refused) if accepts(size) else (accepted, size)
    return accepted


def furthest_accepted(accepts: Callable[[int], bool], accepted: int, goal: int, step: int) -> int:
    """`goal` if it is accepted, and otherwise the nearest multiple of `step` that is."""
    if goal == accepted or accepts(goal):
        return goal
    return last_accepted(accepts, accepted, goal, lambda one, other: (one + other) // step // 2 * step)


def trial_sides(side: Axis, patch: int, given: Mapping[str, int]) -> tuple[int, int]:
    """A height and width below `side.size`, unless given: not square, where models take shortcuts, and odd."""
    height = given.get("height") or side.nearest(max((side.size * 2 // 3) | 1, 2 * patch + 1))
    return height, given.get("width") or side.nearest(max((side.size * 6 // 7) | 1, height + max(patch, 2)))


class InputSearch:
    """Runs a model on generated inputs like those of `template`. `complaint` is its first objection."""

    def __init__(self, template: Signature, run: Callable[[Case], Arrays]) -> None:
        self.template, self._run = template, run
        self.complaint = ""
        self._accepted: dict[frozenset[tuple[str, int]], bool] = {}

    def result(self, sizes: Mapping[str, int], inputs: Sequence[Input] | None = None) -> Arrays | None:
        axes = {name: Axis("length", size) for name, size in sizes.items()}
        signature = replace(self.template, inputs=tuple(inputs or self.template.inputs), axes=axes)
        try:
            case = build_case(signature, Probe("trial"), seed=0)
        except TooLargeError as error:  # a later guess may be smaller
            self.complaint = self.complaint or str(error)
            return None
        try:
            return self._run(case)
        except Exception as error:  # ONNX Runtime's errors have no common base
            self.complaint = self.complaint or first_line(error)
            return None

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        key = frozenset(sizes.items())
        if key not in self._accepted:
            self._accepted[key] = self.result(sizes) is not None
        return self._accepted[key]

    def free_groups(self, usual: Mapping[str, int], axes: Iterable[str]) -> list[tuple[tuple[str, ...], int]]:
        """The smallest sets of axes that can change together, each with the step by which its size can."""
        by_size: dict[int, list[str]] = {}
        for axis in axes:
            by_size.setdefault(usual[axis], []).append(axis)
        found = []
        for left in by_size.values():
            subsets = (group for count in range(2, len(left)) for group in combinations(tuple(left), count))
            for group in [*((axis,) for axis in left), *islice(subsets, _MOST_GROUPS_TRIED), *self._alike(left)]:
                if set(group) <= set(left) and (step := self._step(usual, group)):
                    found.append((group, step))
                    left = [axis for axis in left if axis not in group]
            if left and (step := self._step(usual, left)):
                found.append((tuple(left), step))
        return found

    def _alike(self, axes: Sequence[str]) -> list[tuple[str, ...]]:
        """Axes in the same place of their inputs: with many inputs, these are beyond the subsets that are tried."""
        groups: dict[int, dict[str, None]] = {}
        for spec in self.template.inputs:
            for index, axis in enumerate(spec.shape):
                if axis in axes:
                    groups.setdefault(index, {})[str(axis)] = None
        return [tuple(group) for group in groups.values()]

    def _step(self, usual: Mapping[str, int], group: Sequence[str]) -> int | None:
        """The least step by which the axes can change together. Size 1 proves nothing, since it broadcasts."""
        size = usual[group[0]]
        for step in _STEPS:
            if size % step == 0:
                others = [other for other in (size + step, size - step) if other > 1]
                accepted = [self.accepts({**usual, **dict.fromkeys(group, other)}) for other in others]
                # One side alone is enough at an end of the range, and is chance where strides round.
                further = size + (2 * step if accepted[0] else -2 * step)
                if all(accepted) or (
                    any(accepted) and further > 1 and self.accepts({**usual, **dict.fromkeys(group, further)})
                ):
                    return step
        return None

    def minimum(self, usual: Mapping[str, int], group: Sequence[str], step: int) -> int:
        size = usual[group[0]] // step * step
        return furthest_accepted(lambda each: self.accepts({**usual, **dict.fromkeys(group, each)}), size, step, step)

    def widened(self, sizes: Mapping[str, int]) -> tuple[Input, ...]:
        """Each plain input with the widest range of values that the graph takes without more NaN or infinity."""
        inputs = list(self.template.inputs)
        allowed = _not_finite(self.result(sizes) or {})
        for index, spec in enumerate(inputs):
            for low, high in _wider_ranges(spec):
                trial = [*inputs[:index], replace(spec, low=low, high=high), *inputs[index + 1 :]]
                # A single draw of a small input says little about its range, so its ends are tried too.
                ends = [[*trial[:index], replace(spec, low=end, high=end), *trial[index + 1 :]] for end in (low, high)]
                results = (self.result(sizes, each) for each in (trial, *(ends if len(spec.shape) < 2 else ())))
                if all(result is not None and _not_finite(result) <= allowed for result in results):
                    inputs[index] = trial[index]
                    break
        return tuple(inputs)


def with_axes(search: InputSearch, usual: Mapping[str, int], open_axes: Sequence[str], kind_of: KindOf) -> Signature:
    """The template with its axes. Those that can only change together become one, under the first of their names."""
    inputs = search.widened(usual)
    axes = {name: Axis(kind_of(name, inputs), size, dynamic=False) for name, size in usual.items()}
    renamed: dict[int | str, str] = {}
    for group, step in search.free_groups(usual, open_axes):
        least = search.minimum(usual, group, step)
        axes[group[0]] = replace(axes[group[0]], dynamic=True, minimum=least, multiple=step)
        renamed |= dict.fromkeys(group[1:], group[0])
    return replace(
        search.template,
        inputs=tuple(replace(spec, shape=tuple(renamed.get(axis, axis) for axis in spec.shape)) for spec in inputs),
        axes={name: axis for name, axis in axes.items() if name not in renamed},
    )


def _wider_ranges(spec: Input) -> Sequence[tuple[float, float]]:
    dtype = np.dtype(spec.dtype)
    is_known = spec.low == 0 or 1 == spec.low < spec.high
    if spec.role not in ("values", "pixels", "waveform") or is_known:
        return ()
    if dtype.kind == "f":
        return _FLOAT_RANGES
    limits = np.iinfo(dtype)
    whole = [(limits.min, limits.max)] if dtype.itemsize == 1 else []
    return [*whole, *((low, high) for low, high in _INTEGER_RANGES if low >= limits.min)]


def _not_finite(results: Arrays) -> int:
    return sum(int((~np.isfinite(array)).sum()) for array in results.values() if np.asarray(array).dtype.kind == "f")


def accepted_range(axis: Axis, accepts: Callable[[int], bool]) -> Axis | None:
    """The axis with the step, minimum and maximum that `accepts` shows. None if it refuses all sizes nearby."""
    size = axis.size
    steps = [step for step in range(1, size + 1) if size % step == 0][:_MOST_STEPS_TRIED]
    # Two sizes in a row, since a strided module may take a single neighbour by luck.
    runs = [(step, [size + way * step, size + 2 * way * step]) for step in steps for way in (1, -1)]
    runs += [(step, near[:1]) for step, near in runs]
    step = next((step for step, near in runs if all(axis.admits(each) and accepts(each) for each in near)), None)
    if step is None:
        return None
    axis = replace(axis, multiple=step)
    minimum = furthest_accepted(accepts, size, axis.nearest(1), step)
    reach = axis.nearest(size * 4 + 3 if size <= 1000 else size * 2 + 37)  # of the essential cases
    largest = furthest_accepted(accepts, size, reach, step)
    maximum = axis.maximum if largest == reach else largest
    landmarks = (Landmark(maximum, "limit", "the largest size"),) if maximum and maximum <= _LARGEST_LANDMARK else ()
    return replace(axis, minimum=minimum, maximum=maximum, landmarks=landmarks)
