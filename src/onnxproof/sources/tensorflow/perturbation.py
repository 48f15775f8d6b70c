"""Changes the last bits of inputs and weights at random, to see how far rounding moves a result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnxproof.core.case import Array

# A weight's error stands in for that of the long sum which it is part of.
_LAST_PLACES = 2


def jittered(values: Array, epsilon: float, generator: np.random.Generator) -> Array:
    """Whole numbers stay as they are: ids, masks and sizes are exact, and must remain so."""
    if values.dtype.kind != "f":
        return values
    reach = _LAST_PLACES * max(epsilon, float(np.finfo(values.dtype).eps))
    factors = generator.uniform(1 - reach, 1 + reach, values.shape)
    return np.where(np.floor(values) == values, values, values * factors).astype(values.dtype)


@contextmanager
def perturbed(variables: Sequence[Any], epsilon: float, generator: np.random.Generator) -> Iterator[None]:
    saved = [np.array(variable.numpy()) for variable in variables]
    try:
        for variable, values in zip(variables, saved, strict=True):
            variable.assign(jittered(values, epsilon, generator))
        yield
    finally:
        for variable, values in zip(variables, saved, strict=True):
            variable.assign(values)
