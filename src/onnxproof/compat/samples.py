"""Turns the tensors and lists that a caller holds into arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxproof.cases.from_arrays import numbers
from onnxproof.comparison.arrays import as_array
from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line

Samples = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def read_samples(inputs: Samples | None) -> dict[str, Arrays]:
    """Each sample's arrays, under the name of its case."""
    samples = [] if inputs is None else inputs if isinstance(inputs, Sequence) else [inputs]
    named = {f"sample_{number}": sample for number, sample in enumerate(samples, 1)}
    return {name: read_arrays(name, sample) for name, sample in named.items()}


def read_arrays(name: str, sample: object) -> Arrays:
    if not isinstance(sample, Mapping) or not sample:
        found = "empty" if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
        raise OnnxproofError(
            f"{name} is {found}. Give a mapping of input name to array or tensor, such as a tokenizer returns."
        )
    return {key: _numbers(f"{key} in {name}", value) for key, value in sample.items()}


def _numbers(what: str, value: object) -> Array:
    try:
        array = as_array(value)
    except ValueError as error:
        raise OnnxproofError(f"{what} is not an array ({first_line(error)}). Pad its rows to one length.") from error
    array = numbers(what, array)
    return np.array(array, np.float32 if array.dtype.kind == "f" else array.dtype)
