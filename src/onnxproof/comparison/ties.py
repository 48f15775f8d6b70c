"""Which rows of a result may come in any order, and the order in which another result's rows match them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np

from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.case import Array, Arrays

# Of layouts that fit equally well, the first is taken. Each item of a batch has an order of its own.
_LEADING_AXES = (1, 0, 2)
_MOST_COLUMNS = 256  # of each output: enough to tell rows apart
_MOST_ROWS = 1 << 13


@dataclass(frozen=True)
class Rows:
    """Where outputs keep their rows: on the first axis of length `count` that follows the axes `leading`."""

    leading: tuple[int, ...]
    count: int

    def axis_in(self, array: Array) -> int | None:
        start = len(self.leading)
        has_them = array.shape[:start] == self.leading and self.count in array.shape[start:]
        return array.shape.index(self.count, start) if has_them else None

    def view(self, array: Array) -> Array:
        """With the rows right after the leading axes."""
        return np.moveaxis(array, self.axis_in(array) or 0, len(self.leading))

    def table(self, arrays: Mapping[str, Array], like: Mapping[str, Array]) -> Array:
        """Each row's values in all outputs side by side, so that a row's norm is relative to the size of `like`."""
        columns = []
        for name, other in like.items():
            if self.axis_in(other) is not None and other.size:
                rows = self.view(arrays[name]).reshape(prod(self.leading) * self.count, -1)
                rows = rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)].astype(np.float64)
                scale = distance([Pair(other, other)]).scale if other.dtype.kind == "f" else 1.0
                columns.append(np.nan_to_num(rows).clip(-1e30, 1e30) / ((scale or 1.0) * rows.shape[1] ** 0.5))
        return np.concatenate(columns, axis=1)


@dataclass(frozen=True)
class Ties:
    """What ties among its scores leave free in the original's result. Rows are numbered through all leading axes.

    The rows of each of the `groups` may come in any order. Those in `open_groups` also tie with rows that were not
    kept. If the result changes in another way than by rows, `moved` says how far, by output.
    """

    rows: Rows | None = None
    groups: tuple[tuple[int, ...], ...] = ()
    open_groups: tuple[tuple[int, ...], ...] = ()
    moved: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        count = prod(self.rows.leading) * self.rows.count if self.rows else 0
        if not all(0 <= row < count for group in (*self.groups, *self.open_groups) for row in group):
            raise ValueError("a tied row does not exist")

    def reordered(self, actual: Arrays, desired: Arrays) -> Arrays:
        """`actual`, with each group's rows in the order that suits `desired` best. One order holds for all outputs."""
        if self.rows is None or all(self.rows.axis_in(array) is None for array in desired.values()):
            return actual
        ours, theirs = (self.rows.table(each, desired) for each in (actual, desired))
        order = np.arange(len(ours))
        for group in map(list, (*self.groups, *self.open_groups)):
            free = list(group)
            for row in group:
                order[row] = free.pop(int(_gaps(ours[free], theirs[row]).argmin()))
        return self._with_rows(actual, np.arange(len(order)), actual, order)

    def without_open_groups(self, actual: Arrays, desired: Arrays) -> Arrays:
        """`actual`, with the desired values in the rows where the original may as well have kept others."""
        rows = np.array([row for group in self.open_groups for row in group], int)
        return self._with_rows(actual, rows, desired, rows)

    def _with_rows(self, arrays: Arrays, places: Array, source: Arrays, taken: Array) -> Arrays:
        changed = dict(arrays)
        for name, array in arrays.items():
            if self.rows and self.rows.axis_in(array) is not None:
                shape, changed[name] = (*self.rows.leading, self.rows.count), np.array(array)
                rows = self.rows.view(source[name])[np.unravel_index(taken, shape)]
                self.rows.view(changed[name])[np.unravel_index(places, shape)] = rows
        return changed


def find_ties(usual: Arrays, other: Arrays, margin: float) -> Ties | None:
    """From two results of the original, in the `other` of which each tied row took the place of the next.

    None if they are equal, within `margin` of each output's size.
    """
    if any(other[name].shape != array.shape for name, array in usual.items()):
        return None
    changes = {name: distance([Pair(other[name], array)]).error for name, array in usual.items()}
    moved = {name: change for name, change in changes.items() if change > margin}
    if not moved:
        return None
    layouts = [rows for rows in _layouts(usual[next(iter(moved))]) if _all_have(rows, [usual[name] for name in moved])]
    found = (_exchanges(rows, usual, other, margin) for rows in layouts)
    share, ties = max(found, key=lambda entry: entry[0], default=(0.0, None))
    return ties if share else Ties(moved=moved)


def _layouts(array: Array) -> Iterator[Rows]:
    for start in _LEADING_AXES:
        yield from (Rows(array.shape[:start], count) for count in array.shape[start:] if 1 < count <= _MOST_ROWS)


def _all_have(rows: Rows, arrays: list[Array]) -> bool:
    return all(rows.axis_in(array) is not None for array in arrays)


def _exchanges(rows: Rows, usual: Arrays, other: Arrays, margin: float) -> tuple[float, Ties]:
    """The share of the changed rows that came from another place, and the groups of places that this links."""
    before, after = (rows.table(each, usual) for each in (usual, other))
    changed = np.flatnonzero(_gaps(after, before) > margin)
    labels, strangers = np.arange(len(before)), []
    for row in changed:
        line = slice(start := row - row % rows.count, start + rows.count)
        sources = _gaps(before[line], after[row]) <= margin
        labels[line][np.isin(labels[line], labels[line][sources])] = labels[row]
        strangers += [] if sources.any() else [row]
    groups = {label: tuple(np.flatnonzero(labels == label).tolist()) for label in np.unique(labels[changed])}
    open_groups = tuple(groups.pop(label) for label in np.unique(labels[strangers]))
    return 1 - len(strangers) / len(changed) if len(changed) else 0.0, Ties(rows, tuple(groups.values()), open_groups)


def _gaps(rows: Array, others: Array) -> Array:
    return np.asarray(np.linalg.norm(rows - others, axis=1))
