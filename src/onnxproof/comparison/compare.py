"""Compares two sets of named arrays and returns the numbers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onnxproof.comparison.arrays import as_array, is_integer, is_numeric, read_arrays
from onnxproof.comparison.closeness import Closeness, Mismatch, measure_closeness
from onnxproof.comparison.tolerance import ToleranceOption, Tolerances
from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line

DEFAULT_TOLERANCE = (1e-5, 1e-5)
EXACT = (0.0, 0.0)
UNNAMED = "array"


@dataclass(frozen=True)
class ArrayComparison:
    """One pair of arrays. `closeness` is None if their shapes differ, or only one of them holds numbers."""

    name: str
    actual_shape: tuple[int, ...]
    desired_shape: tuple[int, ...]
    actual_dtype: str
    desired_dtype: str
    atol: float
    rtol: float
    closeness: Closeness | None

    def __bool__(self) -> bool:
        return self.closeness is not None and not self.closeness.mismatched


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`; true only for a pass. `missing` names are only in desired, `extra` only in actual."""

    arrays: tuple[ArrayComparison, ...]
    missing: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        """Inconclusive means that there was nothing to compare: no elements, or only NaN."""
        if self.missing or self.extra or not all(self.arrays):
            return "fail"
        compared = any(array.closeness and array.closeness.size > array.closeness.both_nan for array in self.arrays)
        return "pass" if compared else "inconclusive"

    def __bool__(self) -> bool:
        return self.verdict == "pass"


def compare(
    actual: Any, desired: Any, *, rtol: ToleranceOption = None, atol: ToleranceOption = None, equal_nan: bool = True
) -> Comparison:
    """Compare arrays, tensors, mappings of name to array, or files (.npy, .npz, .safetensors, .pb).

    Giving one tolerance makes the other 0. Where neither is given, both are 1e-5, and integers must be equal.

    Args:
        actual: What is checked.
        desired: The reference.
        rtol: The tolerance relative to `desired`: a number, or a mapping of name to number.
        atol: The absolute tolerance, likewise.
        equal_nan: Whether NaN agrees with NaN in the same place.

    Example:
        >>> onnxproof.compare({"y": [1.0, 2.0]}, {"y": [1.0, 2.001]}, atol=0.01).verdict
        'pass'
    """
    tolerances = Tolerances.parse(atol, rtol)
    actuals, desireds = _named_arrays(actual, "actual"), _named_arrays(desired, "desired")
    # The name of a file's only array is an accident of how it was saved. The keys of two mappings are meant.
    if len(actuals) == len(desireds) == 1 and not (isinstance(actual, Mapping) and isinstance(desired, Mapping)):
        name = _shared_name(next(iter(actuals)), next(iter(desireds)), tolerances)
        actuals, desireds = dict.fromkeys([name], *actuals.values()), dict.fromkeys([name], *desireds.values())
    tolerances.check_names(desireds | actuals)
    shared = [name for name in desireds if name in actuals]
    arrays = tuple(_compare_pair(name, actuals[name], desireds[name], tolerances, equal_nan) for name in shared)
    missing = tuple(name for name in desireds if name not in actuals)
    return Comparison(arrays, missing, extra=tuple(name for name in actuals if name not in desireds))


def _shared_name(actual_name: str, desired_name: str, tolerances: Tolerances) -> str:
    has_tolerance = actual_name in tolerances.atol_by_output or actual_name in tolerances.rtol_by_output
    return actual_name if has_tolerance or desired_name == UNNAMED else desired_name


def _named_arrays(source: Any, side: str) -> Arrays:
    if isinstance(source, str | os.PathLike):
        return read_arrays(Path(source))
    if isinstance(source, Mapping):
        return {str(name): _plain_array(value, f"{side}[{name!r}]") for name, value in source.items()}
    return {UNNAMED: _plain_array(source, side)}


def _plain_array(value: Any, label: str) -> Array:
    advice = "Pass an array, a tensor, a mapping of name to array, or the path of a file."
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise OnnxproofError(f"{label} is not one array ({first_line(error, limit=120)}). {advice}") from error
    if array.dtype == object:
        raise OnnxproofError(f"{label} ({type(value).__name__}) holds Python objects, not numbers. {advice}")
    if np.ma.is_masked(array):
        raise OnnxproofError(f"{label} has masked elements. Fill them, or use assert_allclose, which skips them.")
    return np.asarray(array)


def _compare_pair(name: str, actual: Array, desired: Array, tolerances: Tolerances, equal_nan: bool) -> ArrayComparison:
    atol, rtol = EXACT
    closeness = None
    same_shape = actual.shape == desired.shape
    if is_numeric(actual.dtype) and is_numeric(desired.dtype):
        integers = is_integer(actual.dtype) and is_integer(desired.dtype)
        atol, rtol = tolerances.for_output(name) or (EXACT if integers else DEFAULT_TOLERANCE)
        if same_shape:
            closeness = measure_closeness(actual, desired, rtol=rtol, atol=atol, equal_nan=equal_nan, like_numpy=False)
    elif same_shape and (actual.dtype == desired.dtype or actual.dtype.kind == desired.dtype.kind != "V"):
        closeness = _measure_equality(actual, desired)
    return ArrayComparison(
        name, actual.shape, desired.shape, str(actual.dtype), str(desired.dtype), atol, rtol, closeness
    )


def _measure_equality(actual: Array, desired: Array) -> Closeness:
    """Text, dates and records are equal or not."""
    wrong = np.asarray(actual != desired)
    if not wrong.any():
        return Closeness(wrong.size)
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return Closeness(wrong.size, int(np.count_nonzero(wrong)), worst=Mismatch(index, actual[index], desired[index]))
