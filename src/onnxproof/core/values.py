"""The values of a graph that are not tensors of NumPy's own types: containers, strings, and types such as bfloat16.

A container is a sequence (a list), a map (a dict) or an absent optional (None). It travels boxed in an array of no
axes, so that it passes through all that only hands arrays on.
"""

import re
from typing import Any

import numpy as np

from onnxproof.core.case import Array


def boxed(value: object) -> Array:
    """A container in its box. A tensor stays what it is."""
    if not isinstance(value, list | dict | None):
        return np.asarray(value)
    box = np.empty((), object)
    box[()] = value
    return box


def is_container(array: Array) -> bool:
    return array.dtype.hasobject and not array.ndim and isinstance(array[()], list | dict | None)


def unboxed(array: Array) -> Any:
    return array[()] if is_container(array) else array


def is_text(array: Array) -> bool:
    """Whether it is a tensor of strings."""
    if not array.dtype.hasobject:
        return array.dtype.kind in "US"
    return all(isinstance(each, str | bytes) for each in array.flat)


def as_text(array: Array) -> Array:
    """A tensor of strings as runtimes take and give it."""
    words = [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in array.flat]
    return np.array(words, object).reshape(array.shape)


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of the types that NumPy lacks, such as bfloat16, float8 and int4."""
    return dtype.type.__module__ == "ml_dtypes"


def stored_bits(dtype: np.dtype[Any]) -> int:
    """The bits of an element in ONNX's files and runtimes, which pack those of less than a byte."""
    packed = re.fullmatch(r"(?:u?int|float)([246])(?:_\w+)?", dtype.name)
    return int(packed[1]) if packed else 8 * dtype.itemsize
