"""Finds the checkpoint's weights in a graph's: by name, or else by content, whether transposed, joined or split."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod

import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.graph_names import as_part
from onnxproof.graphs.weights import Block, GraphWeight
from onnxproof.sources.weights import Weight

BLOCK_ELEMENTS = 1 << 18  # read at once
_PATCH_ROWS, _PATCH_ELEMENTS = 12, 288
_SHORTEST_SLICE = 16
_MOST_CANDIDATES = 20_000  # of one shape; beyond that, the search would grow with the square of a graph's size
_TILE = 128
_EQUAL = 0.02
# Unrelated matrices are 1.4 apart, and 4-bit ones up to 0.2 from their own. The norms of two layers can be much alike.
_SAME_MATRIX, _SAME_VECTOR = 0.7, 0.1
_TOOL_SUFFIX = re.compile(r"(_transposed|_quantized|_Q\d|_DQ_Q\d|_merged_\d+)+$")


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """A tensor as a stack of matrices, as experts are stored. A vector is a column, and a kernel's channel a row."""
    sizes = [size for size in shape if size > 1]
    if len(sizes) < 2:
        return 1, prod(sizes), 1
    if len(shape) == 3 and min(shape[1:]) >= _SHORTEST_SLICE:
        return shape[0], shape[1], shape[2]
    return 1, sizes[0], prod(sizes[1:])


@dataclass(frozen=True)
class Matrix:
    """A graph's weight as a matrix, or the matrix `index` of its stack."""

    weight: GraphWeight
    index: int

    @cached_property
    def shape(self) -> tuple[int, int]:
        return _matrix_shape(self.weight.shape)[1:]

    @cached_property
    def _is_read_by_rows(self) -> bool:
        is_stack = _matrix_shape(self.weight.shape)[0] > 1
        return not is_stack and self.weight.shape[:1] == self.shape[:1] and self.weight.size > BLOCK_ELEMENTS

    def blocks(self, rows: range) -> Iterator[tuple[range, Block]]:
        count = max(BLOCK_ELEMENTS // self.shape[1], 1) if self._is_read_by_rows else len(rows)
        for start in range(0, len(rows), count):
            part = rows[start : start + count]
            yield part, self._read(part.start, part.stop)

    def patch(self, rows: Array, columns: Array) -> Block:
        if not self._is_read_by_rows:
            return self._whole[np.ix_(rows, columns)]
        picked = [vars(self._read(row, row + 1)[:, columns]).values() for row in rows.tolist()]
        return Block(*map(np.concatenate, zip(*picked, strict=True)))

    def _read(self, start: int, stop: int) -> Block:
        if self._is_read_by_rows:
            return self.weight.read(start, stop).reshaped((stop - start, self.shape[1]))
        return self._whole[start:stop]

    @cached_property
    def _whole(self) -> Block:
        is_stack = _matrix_shape(self.weight.shape)[0] > 1
        return (self.weight.read(self.index, self.index + 1) if is_stack else self.weight.read()).reshaped(self.shape)


def matrices_of(weight: GraphWeight) -> Iterator[Matrix]:
    return (Matrix(weight, index) for index in range(_matrix_shape(weight.shape)[0]))


@dataclass(frozen=True, eq=False)
class Piece:
    """Part of a checkpoint's matrix, turned as the graph has it. `index` is its place in a stack.

    It begins at the row and column `start` of the turned matrix, and lies `at` a row and column of the graph's.
    """

    of: Weight
    index: int | None
    values: Array
    transposed: bool = False
    start: tuple[int, int] = (0, 0)
    at: tuple[int, int] = (0, 0)

    @property
    def origin(self) -> tuple[str, int | None]:
        """Which of the checkpoint's matrices this is from."""
        return self.of.key, self.index

    def cut(self, axis: int, start: int, length: int) -> "Piece":
        part = slice(start, start + length)
        values = self.values[:, part] if axis else self.values[part]
        return replace(self, values=values, start=(0, start) if axis else (start, 0))


def side_by_side(matrix: Matrix, piece: Piece) -> Iterator[tuple[slice, Block, Array]]:
    (top, left), (height, width) = piece.at, piece.values.shape
    for rows, block in matrix.blocks(range(top, top + height)):
        part = slice(rows.start - top, rows.stop - top)
        yield part, block[:, left : left + width], contiguous(piece.values[part])


def contiguous(values: Array) -> Array:
    """A matrix in float32 with its rows in order. Tiles make a transposed one several times faster to copy."""
    if values.strides[1] == values.itemsize or values.shape[1] == 1:
        return values.astype(np.float32, copy=False)
    copy = np.empty(values.shape, np.float32)
    for start in range(0, values.shape[1], _TILE):
        copy[:, start : start + _TILE] = values[:, start : start + _TILE]
    return copy


def _pieces_of(weight: Weight, only: int | None = None) -> Iterator[Piece]:
    count, *shape = _matrix_shape(weight.values.shape)
    stack = weight.values.reshape(count, *shape)
    for index in range(count) if only is None else range(count)[only : only + 1]:
        piece = Piece(weight, index if count > 1 else None, stack[index])
        yield piece
        if shape[1] > 1:
            yield replace(piece, values=piece.values.T, transposed=True)


def _one_expert(weight: Weight, index: int, size: int) -> list[Piece]:
    """Its matrix of `size` values, both ways, whether the experts lie along a first axis or one under another."""
    values = weight.values
    if values.ndim == 2 and not (values.size % size or size % values.shape[1]):
        values = values.reshape(values.size // size, -1, values.shape[1])
    if values.ndim != 3 or index >= len(values):
        return []
    return [Piece(weight, index, values[index]), Piece(weight, index, values[index].T, transposed=True)]


def _patch_of(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Rows and columns that are spread over a matrix."""
    rows = min(shape[0], _PATCH_ELEMENTS if shape[1] == 1 else _PATCH_ROWS)
    counts = rows, min(shape[1], _PATCH_ELEMENTS // rows)
    first, second = (
        (2 * np.arange(count) + 1) * size // (2 * count) for count, size in zip(counts, shape, strict=True)
    )
    return first, second


class _Candidates:
    """Pieces of one shape, with a patch of each."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces, self.shape = pieces, pieces[0].values.shape
        self._rows, self._columns = _patch_of(self.shape)
        places = np.ix_(self._rows, self._columns)
        self._patches = np.nan_to_num([each.values[places].ravel() for each in pieces]).astype(np.float64)
        self._spread = abs(self._patches - np.median(self._patches, 1, keepdims=True)).mean(1)

    def nearest(self, matrix: Matrix, at: tuple[int, int]) -> tuple[float, Piece]:
        """The least distance, for which a few damaged values or one wrong factor count little, and its piece."""
        found = matrix.patch(self._rows + at[0], self._columns + at[1])
        values = np.nan_to_num(found.values.ravel()).astype(np.float64)
        slack = np.nan_to_num(found.step.ravel()) / 2 + matrix.weight.epsilon * abs(values)
        gaps = np.maximum(abs(self._patches - values) - slack, 0)
        # Zeros, such as the bias of a layer that has none, are near to any vector that is mostly small.
        distances = self._distances(values, gaps) if values.any() else np.full(len(gaps), inf)
        distances[~gaps.any(1)] = 0
        best = int(np.lexsort((abs(self._patches - values).mean(1), distances))[0])
        piece = replace(self.pieces[best], at=at)
        is_chance = distances[best] == 0 and self._spread[best] == 0 and not _is_equal(matrix, piece)
        return inf if is_chance else float(distances[best]), piece

    def _distances(self, values: Array, gaps: Array) -> Array:
        with np.errstate(all="ignore"):
            distances: Array = np.nan_to_num(np.median(gaps, 1) / self._spread, nan=np.inf, posinf=np.inf)
            distances[(np.median(abs(self._patches), 1) == 0) | (self._spread == 0)] = np.inf  # zeros agree by chance
            if self.shape[1] > 1 and len(values) >= 2 * _SHORTEST_SLICE:
                norms = np.linalg.norm(self._patches, axis=1) * np.linalg.norm(values)
                turned = np.sqrt(2 * abs(1 - self._patches @ values / norms)) + _EQUAL
                distances = np.fmin(distances, turned)
        return distances


def _is_equal(matrix: Matrix, piece: Piece) -> bool:
    pairs = side_by_side(matrix, piece)
    return all(
        (abs(block.values - own) <= block.step + matrix.weight.epsilon * abs(own)).all() for _, block, own in pairs
    )


class WeightIndex:
    """The original's weights, indexed by name and by shape."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self._weights = [each for each in weights if each.values.size]
        self._by_key = {each.key: each for each in self._weights if not each.folded_with}
        endings = [(ending, each) for key, each in self._by_key.items() for ending in _endings(key)]
        counts = Counter(ending for ending, _ in endings)
        self._by_ending = {ending: each for ending, each in endings if counts[ending] == 1} | self._by_key
        self._shelves: dict[tuple[int, int, int | None], list[_Candidates]] = {}

    def match(self, matrix: Matrix) -> list[Piece]:
        """The pieces that make up a matrix or its first part."""
        named, is_own_name = self._named(matrix)
        if named and named[0] <= _EQUAL:
            return [named[1]]
        axes = (0, 1) if matrix.shape[1] > 1 else (0,)
        pieces = max((self._joined(matrix, axis) for axis in axes), key=lambda each: sum(x.values.size for x in each))
        # Two weights that have changed places each match by content, so a name that a person chose comes first.
        if named and (not pieces or (is_own_name and pieces[0].origin != named[1].origin)):
            return [named[1]]
        return pieces

    def _named(self, matrix: Matrix) -> tuple[tuple[float, Piece] | None, bool]:
        names = matrix.weight.names
        for name in names:
            bare = _TOOL_SUFFIX.sub("", name)
            weight, pieces = self._by_key.get(name) or self._called(bare), []
            if weight and weight.values.size == matrix.weight.size:
                pieces = list(_pieces_of(weight, only=matrix.index))
            elif (place := as_part(bare)) and (weight := self._called(place[0])):
                pieces = _one_expert(weight, place[1], matrix.weight.size)
            if fitting := [each for each in pieces if each.values.shape == matrix.shape]:
                return _Candidates(fitting).nearest(matrix, (0, 0)), name == names[0] and "." in fitting[0].of.key
        return None, False

    def _called(self, name: str) -> Weight | None:
        return next(filter(None, (self._by_ending.get(name), *map(self._by_key.get, _endings(name)))), None)

    def _joined(self, matrix: Matrix, axis: int) -> list[Piece]:
        """Pieces that follow each other along an axis, as far as any is found."""
        pieces: list[Piece] = []
        done, length, width = 0, matrix.shape[axis], matrix.shape[1 - axis]
        limit = _SAME_MATRIX if matrix.shape[1] > 1 else _SAME_VECTOR
        while done < length:
            at = (0, done) if axis else (done, 0)
            whole = self._shelf(axis, width, None)
            groups = [each for each in whole if min(length, _SHORTEST_SLICE) <= each.shape[axis] <= length - done]
            found = [each.nearest(matrix, at) for each in groups if each.shape[axis] == length]
            if not any(distance <= _EQUAL for distance, _ in found):
                parts = [each for each in groups if each.shape[axis] < length]
                slices = [] if done else self._shelf(axis, width, length)
                found += [each.nearest(matrix, at) for each in (*parts, *slices)]
            near = [each for each in found if each[0] <= limit]
            if not near:
                break
            # Of pieces that fit about as well, the longest explains most.
            least = min(distance for distance, _ in near)
            pieces.append(
                max((x for distance, x in near if distance <= 2 * least + _EQUAL), key=lambda x: x.values.size)
            )
            done += pieces[-1].values.shape[axis]
        return pieces

    def _shelf(self, axis: int, width: int, length: int | None) -> list[_Candidates]:
        """The matrices of that width across `axis`, or their slices of a `length`, in groups of one shape."""
        if (axis, width, length) not in self._shelves:
            groups: dict[tuple[int, ...], list[Piece]] = defaultdict(list)
            for piece in self._pieces:
                if piece.values.shape[1 - axis] == width:
                    for each in [piece] if length is None else _slices(piece, axis, length):
                        groups[each.values.shape].append(each)
            searchable = (each for each in groups.values() if len(each) <= _MOST_CANDIDATES)
            self._shelves[axis, width, length] = list(map(_Candidates, searchable))
        return self._shelves[axis, width, length]

    @cached_property
    def _pieces(self) -> list[Piece]:
        return [piece for weight in self._weights for piece in _pieces_of(weight)]


def _slices(piece: Piece, axis: int, length: int) -> list[Piece]:
    """Where a table is cut short, or joined projections are split: near either end."""
    spare = piece.values.shape[axis] - length
    starts = {0, length, 2 * length, spare - length, spare} if spare > 0 and length >= _SHORTEST_SLICE else ()
    return [piece.cut(axis, start, length) for start in sorted(starts) if 0 <= start <= spare]


def _endings(name: str) -> list[str]:
    """A dotted name without its first parts, since wrappers add some. The longest comes first."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts) - 1)]
