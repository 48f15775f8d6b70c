"""`numpy.testing.assert_allclose`, faster, in constant memory, and with a message that says what would pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxproof.comparison.arrays import arithmetic_dtype, as_array, is_numeric
from onnxproof.comparison.closeness import explain_mismatch, measure_closeness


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
        if _can_measure(actual, desired) and _is_real_number(rtol) and _is_real_number(atol):
            closeness = measure_closeness(actual, desired, rtol=rtol, atol=atol, equal_nan=equal_nan, like_numpy=True)
            reasons = explain_mismatch(closeness, rtol=rtol, atol=atol)
        else:
            np.testing.assert_allclose(_widen(actual), _widen(desired), rtol, atol, equal_nan, str(err_msg), verbose)
    if reasons:
        arrays = [_excerpt(" ACTUAL: ", actual), _excerpt(" DESIRED: ", desired)] if verbose else []
        raise AssertionError("\n".join(filter(None, [header, str(err_msg), *reasons, *arrays])))


def _layout_mismatch(actual: NDArray[Any], desired: NDArray[Any], strict: bool) -> list[str]:
    against_scalar = not strict and 0 in (actual.ndim, desired.ndim)
    if actual.shape != desired.shape and not against_scalar:
        return [f"(shapes {actual.shape}, {desired.shape} mismatch)"]
    if strict and actual.dtype != desired.dtype:
        return [f"(dtypes {actual.dtype}, {desired.dtype} mismatch)"]
    return []


def _can_measure(*arrays: NDArray[Any]) -> bool:
    """Whether the fast path applies. Masked arrays, units, objects and times have rules that only NumPy knows."""
    plain = all(type(array) in (np.ndarray, np.memmap) and is_numeric(array.dtype) for array in arrays)
    # Against a scalar, the last bit of a complex magnitude depends on which of its loops NumPy happens to take.
    return plain and (all(array.ndim for array in arrays) or not any(map(np.iscomplexobj, arrays)))


def _is_real_number(tolerance: object) -> bool:
    return isinstance(tolerance, int | float | np.integer | np.floating)


def _widen(array: NDArray[Any]) -> NDArray[Any]:
    dtype = arithmetic_dtype(array.dtype)
    return array if dtype == array.dtype else array.astype(dtype)


def _excerpt(label: str, array: NDArray[Any]) -> str:
    # NumPy abridges each axis alone, so an array with many short axes would be printed whole.
    if array.ndim > 2 and array.size > 24:
        values = f"{np.array2string(array.flat[:6], precision=6, separator=', ')[:-1]}, ...]"
    else:
        values = np.array2string(array, precision=6, separator=", ", threshold=24, edgeitems=3, prefix=label)
    return f"{label}{values} ({array.dtype}, shape {array.shape})"
