"""Short tolerances that are sure to pass, whatever rounding does to them in the arrays' precision."""

import math
import sys
from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np

TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)


def passing_atol(worst_difference: float, rtol: float, dtype: np.dtype[Any]) -> float | None:
    """An atol that covers the worst mismatch. None if `rtol` would undo it."""
    return _round_up(worst_difference, dtype) if _is_ordinary(rtol, dtype) else None


def passing_rtol(worst_ratio: float, atol: float, dtype: np.dtype[Any]) -> float | None:
    """An rtol that covers the worst mismatch. None if `atol` would undo it, or a desired value is (nearly) 0."""
    rtol = _round_up(worst_ratio, dtype)
    return rtol if _is_ordinary(rtol, dtype) and _is_ordinary(atol, dtype) else None


def _is_ordinary(tolerance: float, dtype: np.dtype[Any]) -> bool:
    """A tolerance that overflows becomes infinity, and that times a desired 0 is NaN, which nothing is below."""
    return 0 <= float(tolerance) <= min(float(np.finfo(dtype).max), sys.float_info.max)


def _round_up(value: float, dtype: np.dtype[Any]) -> float:
    precision = np.finfo(dtype)
    epsilon = max(float(precision.eps), sys.float_info.epsilon)
    step = max(float(precision.smallest_subnormal), math.ulp(0.0))
    return float(TWO_DIGITS_UP.create_decimal_from_float(value * (1 + 4 * epsilon) + step))
