"""Compares all of a graph's weight with its piece of the checkpoint, as closely as its storage allows."""

import warnings
from dataclasses import dataclass
from itertools import groupby

import ml_dtypes
import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.text import some_of
from onnxproof.graphs.weights import Block
from onnxproof.verifier.audit.matching import Matrix, Piece, side_by_side

_FLOAT_ULPS, _FOLDING_ERROR = 4, 1e-5  # folding a norm into a weight rounds a few times
_HALF_ROUNDING = 2.0**-8  # a quantiser may start from weights in bfloat16, and keep its scales in float16
_ROUNDED, _FAR = 0.51, 0.9  # in steps
# Calibrated rounding (GPTQ, HQQ, a search for the scale) moves single values further, but no whole row.
_MOST_STEPS, _MOST_OFFSET, _MOST_SLOPE, _LARGE_ERROR = 2.5, 0.5, 0.1, 0.25
_CLAMPED = 1e4  # converters to float16 may cut larger values down to this
_SIGMAS = 6
_EVEN = 0.03
_WIDESPREAD = 0.25
_SOME = 0.4


@dataclass(frozen=True)
class Deviation:
    """Where a graph's weight is not the checkpoint's `key`. `share` of its values lie there.

    `slope` is the factor from the checkpoint's values there to the graph's, and `rest` what that leaves unexplained.
    The factor `is_uniform` unless it changes from row to row, or from column to column.
    In a stack, such as of experts, all this is about the `matrix` of that index, which is a `portion` of the weight.
    """

    key: str
    where: str
    share: float
    slope: float
    rest: float
    is_uniform: bool
    matrix: int | None = None
    portion: float = 1.0

    @property
    def is_widespread(self) -> bool:
        return self.share >= _WIDESPREAD


def deviation(matrix: Matrix, piece: Piece) -> Deviation | None:
    is_quantised = matrix.weight.scaling is not None
    epsilon = max(matrix.weight.epsilon, float(ml_dtypes.finfo(piece.values.dtype).eps))
    loose, far = _Sums(piece), _Sums(piece)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # rows of zeros have no slope
        for rows, block, own in side_by_side(matrix, piece):
            if is_quantised:
                steps = _steps_apart(block, own)
                loose.add(rows, ~(steps <= _ROUNDED))
                far.add(rows, ~(steps <= _FAR))
            elif not np.array_equal(block.values, own):
                far.add(rows, _floats_apart(block.values, own, epsilon))
        if not far.lines[0].any():
            return None
        is_calibrated = is_quantised and min(piece.values.shape) > 1 and all(np.median(x) > 0 for x in loose.lines)
        fit = _Fit(matrix, piece)
        bad = [fit.strays(axis) if is_calibrated else far.lines[axis] > 0 for axis in (0, 1)]
        inputs = matrix.weight.scaling.input_axis(len(matrix.weight.shape)) if matrix.weight.scaling else None
        # Calibration hands a huge input channel's errors to others, which can take some of those far off.
        if is_calibrated and inputs is not None and not bad[1 - inputs].any() and bad[inputs].mean() < _SOME:
            return None
        if not (bad[0].any() or bad[1].any()):
            return None
        own_rows, own_columns = bad[piece.transposed], bad[not piece.transposed]
        by_columns = not own_rows.any() or (0 < own_columns.sum() < own_rows.sum() and own_columns.mean() < 0.9)
        axis = int(piece.transposed != by_columns)
        share = bad[axis].mean() if is_calibrated else far.lines[0].sum() / piece.values.size
        if is_quantised and bad[0].mean() > 0.9 and bad[1].mean() > 0.9:
            share = 1.0  # small values stay within a step, whatever the scale
        where, line = _where(piece, axis, bad[axis]), fit.over(axis, bad[axis])
        portion = 1.0 if piece.index is None else piece.values.size / piece.of.values.size
        return Deviation(piece.of.key, where, float(share), *line, fit.is_uniform(), piece.index, portion)


def _floats_apart(values: Array, own: Array, epsilon: float) -> Array:
    finite = np.where(np.isfinite(own), abs(own), 0)
    allowed = max(_FLOAT_ULPS * epsilon, _FOLDING_ERROR) * (finite + np.median(finite)) + epsilon**2
    agree = (abs(values - own) <= allowed) | (values == own) | (np.isnan(values) & np.isnan(own))
    is_clamped = (epsilon > _FOLDING_ERROR) & (abs(own) > _CLAMPED) & (values * np.sign(own) >= _CLAMPED)
    apart: Array = ~(agree | is_clamped)
    return apart


def _error(block: Block, own: Array) -> Array:
    """The difference, but for values that were clipped to the end of their range."""
    error = block.values - own
    error[error * block.side < 0] = 0
    return error


def _steps_apart(block: Block, own: Array) -> Array:
    steps: Array = (abs(_error(block, own)) - _HALF_ROUNDING * abs(own)) / (block.step + np.float32(1e-30))
    return steps


class _Sums:
    """Sums over each row, and over each column."""

    def __init__(self, piece: Piece) -> None:
        self.lines = [np.zeros(size) for size in piece.values.shape]

    def add(self, rows: slice, values: Array) -> None:
        if values.any():
            self.lines[0][rows] += values.sum(1)
            self.lines[1] += values.sum(0)


class _Fit:
    """How each row and column of a weight relates to the checkpoint's."""

    def __init__(self, matrix: Matrix, piece: Piece) -> None:
        self._shape = piece.values.shape
        self._sums = [_Sums(piece) for _ in range(5)]
        for rows, block, own in side_by_side(matrix, piece):
            error, step = block.values - own, block.step
            terms = (own * own, error * own, error * error, error * step, step * step)
            for sums, term in zip(self._sums, terms, strict=True):
                sums.add(rows, term)

    def strays(self, axis: int) -> Array:
        """The lines that are further off than calibrated rounding puts any: in all, by an offset, or by a factor."""
        size, along, error, offset, step = (each.lines[axis] for each in self._sums)
        chance = _SIGMAS / np.sqrt(self._shape[1 - axis])
        steps, coarseness = np.sqrt(error / step), step / size
        slope = along / size
        unexplained = np.sqrt(np.maximum(error / size - slope**2, 0))
        # Values that are small beside their step round towards 0.
        allowed = _MOST_SLOPE + coarseness / 4
        is_scaled = abs(slope) > allowed + chance * unexplained
        if abs(np.nanmedian(slope)) > np.nanmedian(allowed) / 2 + np.nanmedian(chance * unexplained) / 2:
            is_scaled[:] = True
        is_far = (steps > _MOST_STEPS) & ((error > _LARGE_ERROR**2 * size) | (np.nanmedian(steps) > _MOST_STEPS))
        strays: Array = is_scaled | is_far | (abs(offset / step) > _MOST_OFFSET + chance * steps) | ~np.isfinite(error)
        return strays

    def is_uniform(self) -> bool:
        for axis in (axis for axis in (0, 1) if self._shape[1 - axis] > 1):
            size, along, error = (each.lines[axis] for each in self._sums[:3])
            low, high = np.nanpercentile(along / size, [25, 75])
            noise = np.sqrt(np.nanmedian(abs(error / size - (along / size) ** 2)) / self._shape[1 - axis])
            if high - low > _EVEN + _SIGMAS * noise / 2:
                return False
        return True

    def over(self, axis: int, lines: Array) -> tuple[float, float]:
        size, along, error = (each.lines[axis][lines].sum() for each in self._sums[:3])
        return float(1 + along / size), float(np.sqrt(max(error / size - (along / size) ** 2, 0)))


def _where(piece: Piece, axis: int, lines: Array) -> str:
    noun = "element" if piece.values.shape[1] == 1 else "row" if axis == piece.transposed else "column"
    within = "" if piece.index is None else f" of its matrix {piece.index}"
    within += f", with {piece.of.folded_with} folded in" if piece.of.folded_with else ""
    if lines.all() and not any(piece.start):
        return f"every {noun}{within}"
    numbers = (np.flatnonzero(lines) + piece.start[axis]).tolist()
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
    return f"{noun}{'s' * (len(numbers) > 1)} {some_of(spans, 5)}{within}"
