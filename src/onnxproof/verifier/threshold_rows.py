"""Rows of input values on both sides of each threshold, and on it where rounding cannot decide the side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxproof.core.case import Array
from onnxproof.graphs.thresholds import THRESHOLD, Forest, Thresholds

_MIXED_ROWS_PER_LAYER, _MOST_MIXED_ROWS = 16, 512


@dataclass(frozen=True)
class Row:
    """A value for each element of the inputs. Rows of one `group` can share a case, since none drowns another.

    A row that lies on thresholds has one `beside` them, which shows the original's noise without their jumps.
    """

    group: str
    values: Array
    beside: Array | None = None


class ThresholdRows:
    """`graphs` are the candidate and any original that is a graph too. `usual` is an ordinary row.

    `whole` marks the elements that are integers. Thresholds that only one of the graphs has come first.
    """

    def __init__(self, graphs: Sequence[Thresholds], usual: Array, whole: Array, seed: int) -> None:
        self._graphs, self._usual, self._whole = graphs, usual, whole
        self._generator = np.random.default_rng(seed)
        by_graph = [_joined([*each.steps, *(forest.thresholds for forest in each.forests)]) for each in graphs]
        self._shared = np.intersect1d(_keys(by_graph[0]), _keys(by_graph[-1]))
        # Boosted trees use a few values many times, so a split may move to one that others have.
        counts = [_occurrences(self._shared, np.sort(_keys(by_graph[index]))) for index in (0, -1)]
        self._unchanged = self._shared[counts[0] == counts[1]]
        self._shared_bends = np.intersect1d(_keys(_joined(graphs[0].bends)), _keys(_joined(graphs[-1].bends)))
        steps = _joined(by_graph)
        # An equivalent comparison of the other graph may round, and so take the other side at the very value.
        is_sharp = steps["exact"] & (steps["equality"] | np.isin(_keys(steps), self._shared))
        self._blurred = _Neighbourhoods(steps[~is_sharp])
        avoided = _Neighbourhoods(steps[~is_sharp | ~whole[steps["element"]]])
        points = np.concatenate([_keys(steps, self._beside(steps, side, steps["margin"])) for side in (-1, 1)])
        self._safe = np.unique(points[~avoided.hold(points)])
        self._avoided = avoided

    def __iter__(self) -> Iterator[Row]:
        forests = [forest for graph in self._graphs for forest in graph.forests]
        layers = list(self._layers())
        for shared in (False, True):
            yield from (
                row for layer, is_step, each in layers if each == shared for row in self._around(layer, is_step)
            )
            if not shared:
                yield from (row for forest in forests for row in self._through(forest, only_unshared=True))
        yield from self._mixed([layer for layer, is_step, _ in layers if is_step])
        # What the other graph does not share has had its rows.
        yield from (row for forest in self._graphs[-1].forests for row in self._through(forest, only_unshared=False))

    def _layers(self) -> Iterator[tuple[Array, bool, bool]]:
        """Thresholds of like size, at most one for each element. Also whether they are steps, and in both graphs."""
        seen = set()
        for graph in self._graphs:
            for comparisons, shared in ((graph.steps, self._shared), (graph.bends, self._shared_bends)):
                for each in comparisons:
                    keys, first = np.unique(_keys(each), return_index=True)
                    if (identity := (comparisons is graph.steps, keys.tobytes())) in seen:
                        continue
                    seen.add(identity)
                    ranks = np.arange(len(keys)) - np.searchsorted(keys.real, keys.real)
                    labels = ranks + 1j * _magnitude(keys.imag)
                    for label in np.unique(labels):
                        chosen = labels == label
                        yield each[first[chosen]], identity[0], bool(np.isin(keys[chosen], shared).all())

    def _around(self, layer: Array, is_step: bool) -> Iterator[Row]:
        """A clip shows only well beyond its bound. Half of the elements keep a row from being constant."""
        elements, size = layer["element"], 100.0 ** _magnitude(layer["value"][0])
        name = f"thresholds_up_to_{size:g}"
        far = [self._beside(layer, side, np.maximum(abs(layer["value"]), 1) / 2) for side in (-1, 1)]
        far = [np.where(self._avoided.hold(_keys(layer, values)), np.nan, values) for values in far]
        near = [self._nearest(layer, side) for side in (-1, 1)] if is_step else []
        half = self._generator.permutation(len(layer)) % 2 == 0
        for chosen in (slice(None), half)[: len(layer)]:
            for values in (*near, *far):
                yield Row(f"around_{name}", _with(self._usual, elements[chosen], values[chosen]))
            if is_step and not np.isnan(on := self._on(layer)[chosen]).all():
                beside = _with(self._usual, elements[chosen], near[1][chosen])
                yield Row(f"on_{name}", _with(beside, elements[chosen], on), beside)

    def _mixed(self, layers: Sequence[Array]) -> Iterator[Row]:
        """Each step on a side of its own, for those that count only together."""
        sides = [[self._nearest(layer, side) for side in (-1, 1)] for layer in layers]
        for _ in range(min(_MIXED_ROWS_PER_LAYER * (len(layers) - 1), _MOST_MIXED_ROWS)):
            values = self._usual
            for index in self._generator.permutation(len(layers))[:_MOST_MIXED_ROWS]:
                values = _with(values, layers[index]["element"], sides[index][self._generator.integers(2)])
            yield Row("around_several_thresholds", values)

    def _through(self, forest: Forest, only_unshared: bool) -> Iterator[Row]:
        """Rows that reach each split. Those further down stay beside it, so each leaf below shows its side."""
        splits = forest.thresholds
        is_new = ~np.isin(_keys(splits), self._unchanged) & (splits["element"] >= 0)
        if only_unshared and not is_new.any():
            return
        below, on, above = self._nearest(splits, -1), self._on(splits), self._nearest(splits, 1)
        sides, children = np.stack([below, on, above], axis=1).tolist(), forest.children.tolist()
        elements, seen = splits["element"].tolist(), set()
        for root in forest.roots:
            start = self._generator.choice(self._safe, min(len(self._safe), 4 * len(self._usual)))
            pending = [(root, _with(self._usual, start.real.astype(int), start.imag), not only_unshared)]
            while pending:
                split, values, is_wanted = pending.pop()
                if split < 0 or split in seen:
                    continue
                seen.add(split)
                is_wanted |= is_new[split]
                rows = [values.copy() for _ in sides[split]]
                for row, value in zip(rows, sides[split], strict=True):
                    if value == value:  # not NaN
                        row[elements[split]] = value
                pending += [(children[split][side], rows[side], is_wanted) for side in (1, 0, 2)]
                if is_wanted:
                    yield from (Row("around_tree_splits", rows[side]) for side in (0, 2))
                    if rows[1][elements[split]] == sides[split][1]:
                        yield Row("on_tree_splits", rows[1], rows[2])

    def _beside(self, thresholds: Array, side: int, distance: Array) -> Array:
        values = thresholds["value"] + side * distance
        return np.asarray(np.where(self._whole[thresholds["element"]], side * np.ceil(side * values), values))

    def _nearest(self, thresholds: Array, side: int) -> Array:
        """The closest values on that side that no rounding can carry across any step. NaN where there is none."""
        padded = np.concatenate([[-2], self._safe, [-2]])
        places = np.searchsorted(self._safe, _keys(thresholds), "right" if side > 0 else "left") + (side > 0)
        return np.where(padded[places].real == thresholds["element"], padded[places].imag, np.nan)

    def _on(self, thresholds: Array) -> Array:
        """The very values, and NaN where rounding decides on which side they fall."""
        is_usable = (thresholds["element"] >= 0) & ~self._blurred.hold(_keys(thresholds))
        is_usable &= ~self._whole[thresholds["element"]] | (thresholds["value"] % 1 == 0)
        return np.where(is_usable, thresholds["value"], np.nan)


class _Neighbourhoods:
    """The values within half the margin of some thresholds."""

    def __init__(self, thresholds: Array) -> None:
        ends = (thresholds["value"] + side * thresholds["margin"] / 2 for side in (-1, 1))
        self._starts, self._stops = (np.sort(_keys(thresholds, each)) for each in ends)

    def hold(self, keys: Array) -> Array:
        return np.asarray(np.searchsorted(self._starts, keys) > np.searchsorted(self._stops, keys))


def _keys(thresholds: Array, values: Array | None = None) -> Array:
    """Complex numbers, since NumPy sorts and searches those by their real part first: the element, then the value."""
    return np.asarray(thresholds["element"] + 1j * (thresholds["value"] if values is None else values))


def _occurrences(keys: Array, among: Array) -> Array:
    return np.asarray(np.searchsorted(among, keys, "right") - np.searchsorted(among, keys))


def _joined(thresholds: Sequence[Array]) -> Array:
    whole = np.concatenate([np.empty(0, THRESHOLD), *thresholds])
    return np.asarray(whole[whole["element"] >= 0])


def _magnitude(values: Array) -> Array:
    return np.asarray(np.ceil(np.log10(np.maximum(abs(values), 1)) / 2))


def _with(row: Array, elements: Array, values: Array) -> Array:
    changed, is_known = row.copy(), ~np.isnan(values)
    changed[elements[is_known]] = values[is_known]
    return changed
