"""Where `abs(actual - desired) <= atol + rtol * abs(desired)` fails, and what would pass, in one pass over the arrays.

`assert_allclose` is NumPy's on top of that: faster, in constant memory, and with the better message.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxproof.comparison.arrays import (
    Block,
    PairedBlocks,
    Positions,
    Scratch,
    arithmetic_dtype,
    as_array,
    is_integer,
    is_numeric,
)
from onnxproof.core.case import Array

# Several times what float16 can lose in rounding the difference and the limit, in normal and subnormal numbers.
RELATIVE_MARGIN = 2.0**-8
ABSOLUTE_MARGIN = 2.0**-23
TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)
_REAL = (int, float, np.integer, np.floating)


@dataclass(frozen=True)
class Mismatch:
    """One element that is out of tolerance."""

    index: tuple[int, ...]
    actual: Any
    desired: Any


@dataclass(frozen=True)
class Closeness:
    """How two arrays agree at one tolerance.

    `worst` is a mismatched NaN or infinity if there is one, else the mismatch with the largest difference.
    `passing_atol` passes with the same rtol, and `passing_rtol` with the same atol; each is None if nothing
    mismatched or if no such value exists.
    """

    size: int
    mismatched: int = 0
    not_finite: int = 0  # mismatches that involve NaN or infinity, which no tolerance excuses
    both_nan: int = 0
    largest_difference: float = 0.0  # over the elements that are finite on both sides
    worst: Mismatch | None = None
    passing_atol: float | None = None
    passing_rtol: float | None = None


def measure_closeness(
    actual: Array, desired: Array, *, rtol: float, atol: float, equal_nan: bool, like_numpy: bool
) -> Closeness:
    """Compare numeric arrays that broadcast together.

    `like_numpy` keeps NumPy's rounding, so that the verdict is NumPy's to the last bit. Without it, float16 is widened
    and integers beyond 2**53 are told apart. With it, float16's `largest_difference` skips clear agreements.
    """
    dtypes = arithmetic_dtype(actual.dtype), arithmetic_dtype(desired.dtype)
    if not like_numpy:
        dtypes = _widen_half(dtypes[0]), _widen_half(dtypes[1])
    exact_integers = not like_numpy and all(map(is_integer, dtypes))
    blocks = PairedBlocks(actual, desired, dtypes)
    tally = _Tally(rtol, atol, equal_nan, np.result_type(dtypes[1], 1.0), exact_integers)
    all_half = dtypes[0] == dtypes[1] == np.float16
    with np.errstate(all="ignore"):
        for block in _doubtful_halves(blocks, rtol, atol) if all_half else blocks:
            tally.add(*block)
    return tally.result(blocks)


@dataclass
class _Tally:
    """The counts and worst elements of the blocks seen so far."""

    rtol: float
    atol: float
    equal_nan: bool
    limit_dtype: np.dtype[Any]  # NumPy computes the limit in the precision of `desired`
    exact_integers: bool
    mismatched: int = 0
    not_finite: int = 0
    both_nan: int = 0
    largest_difference: float = 0.0
    worst_position: int = 0
    worst_difference: float = -1.0
    worst_ratio: float = 0.0
    differences: Scratch = field(default_factory=Scratch)
    limits: Scratch = field(default_factory=Scratch)

    def add(self, positions: Positions, actual: Array, desired: Array) -> None:
        inexact = np.ascontiguousarray(desired, self.limit_dtype)
        difference = self.differences.apply(np.subtract, actual, inexact)
        # In place or on a reversed view, NumPy rounds a complex magnitude differently in the last bit.
        difference = np.abs(difference, out=None if difference.dtype.kind == "c" else difference)
        if self.exact_integers:
            difference = _integer_difference(actual, desired, difference)
        largest = difference.max()
        if not np.isfinite(largest):
            suspects = np.flatnonzero(~np.isfinite(difference))
            difference[self._add_not_finite(positions, suspects, actual[suspects], inexact[suspects])] = 0
            largest = difference.max()
        self.largest_difference = max(self.largest_difference, float(largest))
        if largest == 0:
            return
        magnitude = self.limits.apply(np.abs, inexact)
        limit = self.limits.apply(np.multiply, self.rtol, magnitude)
        limit = self.limits.apply(np.add, self.atol, limit)
        close = difference <= limit
        if not close.all():
            close |= difference == 0  # equal values agree even where the limit is negative or NaN
            self._add_mismatches(positions, close, difference, inexact)

    def _add_not_finite(
        self, positions: Positions, suspects: NDArray[np.intp], actual: Array, desired: Array
    ) -> NDArray[np.intp]:
        """Judge and return the suspects with NaN or infinity on either side. In the rest, subtraction overflowed."""
        not_finite = ~(np.isfinite(actual) & np.isfinite(desired))
        wrong = not_finite & (actual != desired)
        both_nan = np.isnan(actual) & np.isnan(desired)
        self.both_nan += int(np.count_nonzero(both_nan))
        if self.equal_nan:
            wrong &= ~both_nan
        count = int(np.count_nonzero(wrong))
        if count and not self.not_finite:
            self.worst_position = int(positions[suspects[wrong.argmax()]])
        self.not_finite += count
        self.mismatched += count
        return np.compress(not_finite, suspects)

    def _add_mismatches(self, positions: Positions, close: NDArray[np.bool], difference: Array, desired: Array) -> None:
        count = close.size - int(np.count_nonzero(close))
        self.mismatched += count
        if self.not_finite or not count:
            return
        np.putmask(difference, close, 0)
        worst = int(difference.argmax())
        if float(difference[worst]) > self.worst_difference:
            self.worst_position, self.worst_difference = int(positions[worst]), float(difference[worst])
        difference += np.finfo(self.limit_dtype).smallest_subnormal  # what rounding can take from a tiny limit
        ratios = np.divide(difference, self.limits.apply(np.abs, desired), out=difference)
        np.putmask(ratios, close, 0)
        self.worst_ratio = float(np.maximum(self.worst_ratio, ratios.max()))

    def result(self, blocks: PairedBlocks) -> Closeness:
        worst = atol = rtol = None
        if self.mismatched:
            index = blocks.index(self.worst_position)
            worst = Mismatch(index, blocks.actual[index], blocks.desired[index])
        if self.mismatched and not self.not_finite:
            # Each covers the worst mismatch, unless the other tolerance would undo it or a desired value is nearly 0.
            dtype = self.limit_dtype
            atol = _round_up(self.worst_difference, dtype) if _is_ordinary(self.rtol, dtype) else None
            rtol = _round_up(self.worst_ratio, dtype)
            rtol = rtol if _is_ordinary(rtol, dtype) and _is_ordinary(self.atol, dtype) else None
        counts = blocks.actual.size, self.mismatched, self.not_finite, self.both_nan
        return Closeness(*counts, self.largest_difference, worst, atol, rtol)


def _widen_half(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32) if dtype.kind == "f" else dtype


def _integer_difference(actual: Array, desired: Array, rounded: Array) -> Array:
    """The exact difference wherever it fits: subtraction modulo 2**64 suits any mix of signs."""
    wrapped = (actual.astype(np.uint64) - desired.astype(np.uint64)).view(np.int64)
    return np.where(rounded < 2.0**62, np.abs(wrapped), rounded)


def _doubtful_halves(blocks: PairedBlocks, rtol: float, atol: float) -> Iterator[Block]:
    """Of float16 blocks, the elements that are neither equal nor clearly within tolerance.

    NumPy emulates float16 slowly, and float32 can clear most elements first without changing the verdict.
    """
    rtol, atol = (float(np.float16(0) + tolerance) for tolerance in (rtol, atol))  # as NumPy will round them
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        rtol = atol = 0.0  # the margins do not hold for these, so only equal elements are cleared
    safe_rtol, safe_atol = rtol * (1 - RELATIVE_MARGIN), atol * (1 - RELATIVE_MARGIN) - ABSOLUTE_MARGIN
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)

    def widen(halves: Array) -> NDArray[np.float32]:
        return every_half.take(halves.view(np.uint16), mode="wrap")  # quicker than NumPy's cast

    for positions, actual, desired in blocks:
        wide = widen(desired)
        difference = np.abs(widen(actual) - wide)
        clear = (difference < safe_atol + safe_rtol * np.abs(wide)) | (difference == 0)
        if not clear.all():
            doubtful = np.flatnonzero(~clear)
            yield positions[0] + doubtful, actual[doubtful], desired[doubtful]


def _is_ordinary(tolerance: float, dtype: np.dtype[Any]) -> bool:
    """Whether a tolerance is finite in `dtype`. Infinity times a desired 0 is NaN, which nothing is below."""
    return 0 <= float(tolerance) <= min(float(np.finfo(dtype).max), sys.float_info.max)


def _round_up(value: float, dtype: np.dtype[Any]) -> float:
    """A number of two digits that stays above `value` however `dtype` rounds it."""
    precision = np.finfo(dtype)
    epsilon = max(float(precision.eps), sys.float_info.epsilon)
    step = max(float(precision.smallest_subnormal), math.ulp(0.0))
    return float(TWO_DIGITS_UP.create_decimal_from_float(value * (1 + 4 * epsilon) + step))


def explain_mismatch(closeness: Closeness, *, rtol: float, atol: float) -> list[str]:
    """The count, the worst element, and the tolerance that would pass. No lines if the arrays agree."""
    worst = closeness.worst
    if worst is None:
        return []
    share = 100 * closeness.mismatched / closeness.size
    where = f" at index {list(worst.index)}" if worst.index else ""
    return [
        f"Mismatched elements: {closeness.mismatched} / {closeness.size} ({share:.3g}%)",
        f"Worst{where}: actual {worst.actual!s}, desired {worst.desired!s}",
        *_advice(closeness, float(rtol), float(atol)),
    ]


def _advice(closeness: Closeness, rtol: float, atol: float) -> list[str]:
    if closeness.not_finite:
        return [f"No tolerance would pass: NaN or infinity in {closeness.not_finite} of the mismatched elements"]
    choices = [
        f"rtol={_in_full(new_rtol)}, atol={_in_full(new_atol)}"
        for new_rtol, new_atol in ((rtol, closeness.passing_atol), (closeness.passing_rtol, atol))
        if new_rtol is not None and new_atol is not None
    ]
    return [f"Would pass with {' or with '.join(choices)}"] if choices else []


def _in_full(tolerance: float) -> str:
    """Every digit, since a rounded tolerance might not pass."""
    return repr(tolerance).removesuffix(".0")


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: float = 1e-7,
    atol: float = 0,
    equal_nan: bool = True,
    err_msg: object = "",
    verbose: bool = True,
    *,
    strict: bool = False,
) -> None:
    """Raise AssertionError unless `abs(actual - desired) <= atol + rtol * abs(desired)` holds everywhere.

    The arguments and the verdict are those of `numpy.testing.assert_allclose`.

    Args:
        actual: An array or a PyTorch tensor. bfloat16 and float8 values are compared as float32.
        desired: The reference, likewise.
        rtol: The tolerance relative to `desired`.
        atol: The absolute tolerance.
        equal_nan: Whether NaN agrees with NaN in the same place.
        err_msg: Your own text for the error.
        verbose: Whether the error shows the two arrays.
        strict: Also require equal shapes and types, with no broadcasting of a scalar.

    Example:
        >>> onnxproof.assert_allclose([1.0, 2.0], [1.0, 2.001], atol=0.01)
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    actual, desired = as_array(actual), as_array(desired)
    header = f"Not equal to tolerance rtol={rtol:g}, atol={atol:g}"
    reasons = _layout_mismatch(actual, desired, strict)
    if not reasons:
        if _can_measure(actual, desired) and isinstance(rtol, _REAL) and isinstance(atol, _REAL):
            closeness = measure_closeness(actual, desired, rtol=rtol, atol=atol, equal_nan=equal_nan, like_numpy=True)
            reasons = explain_mismatch(closeness, rtol=rtol, atol=atol)
        else:
            np.testing.assert_allclose(_widen(actual), _widen(desired), rtol, atol, equal_nan, str(err_msg), verbose)
    if reasons:
        arrays = [_excerpt(" ACTUAL: ", actual), _excerpt(" DESIRED: ", desired)] if verbose else []
        raise AssertionError("\n".join(filter(None, [header, str(err_msg), *reasons, *arrays])))


def _layout_mismatch(actual: Array, desired: Array, strict: bool) -> list[str]:
    against_scalar = not strict and 0 in (actual.ndim, desired.ndim)
    if actual.shape != desired.shape and not against_scalar:
        return [f"(shapes {actual.shape}, {desired.shape} mismatch)"]
    if strict and actual.dtype != desired.dtype:
        return [f"(dtypes {actual.dtype}, {desired.dtype} mismatch)"]
    return []


def _can_measure(*arrays: Array) -> bool:
    """Whether the fast path applies. Masked arrays, units, objects and times have rules that only NumPy knows."""
    plain = all(type(array) in (np.ndarray, np.memmap) and is_numeric(array.dtype) for array in arrays)
    # Against a scalar, the last bit of a complex magnitude depends on which of its loops NumPy happens to take.
    return plain and (all(array.ndim for array in arrays) or not any(map(np.iscomplexobj, arrays)))


def _widen(array: Array) -> Array:
    dtype = arithmetic_dtype(array.dtype)
    return array if dtype == array.dtype else array.astype(dtype)


def _excerpt(label: str, array: Array) -> str:
    # NumPy abridges each axis alone, so an array with many short axes would be printed whole.
    if array.ndim > 2 and array.size > 24:
        values = f"{np.array2string(array.flat[:6], precision=6, separator=', ')[:-1]}, ...]"
    else:
        values = np.array2string(array, precision=6, separator=", ", threshold=24, edgeitems=3, prefix=label)
    return f"{label}{values} ({array.dtype}, shape {array.shape})"
