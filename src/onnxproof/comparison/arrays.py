"""Tensors as NumPy arrays, and walks over two arrays in blocks that fit the processor's cache. Nothing is copied."""

import sys
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnxproof.core.case import Array

BLOCK_ELEMENTS = 64 * 1024
CACHE_LINE = 64

Positions = range | NDArray[np.intp]
Block = tuple[Positions, Array, Array]


def as_array(value: Any) -> Array:
    """`value` as an array of the same dtype. Subclasses such as masked arrays stay what they are."""
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it already
    if torch is not None:
        if isinstance(value, torch.Tensor):
            return _from_tensor(value, torch)
        if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            return np.asanyarray([as_array(item) for item in value])
    array: Array = np.asanyarray(value)
    return array


def arithmetic_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` itself, or for bfloat16 and its kin a NumPy type that holds all their values."""
    if dtype.type.__module__ != ml_dtypes.__name__:
        return dtype
    return np.dtype(np.complex64 if "complex" in dtype.name else np.float32)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return arithmetic_dtype(dtype).kind in "biufc"


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def _from_tensor(tensor: Any, torch: Any) -> Array:
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    foreign_type = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if foreign_type is None:
        return np.asarray(tensor.numpy())
    # PyTorch will not hand bfloat16 or float8 to NumPy, so the bits travel as integers.
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return np.asarray(bits.numpy().view(foreign_type))


class PairedBlocks:
    """Matching one-dimensional pieces of two arrays, cast to `dtypes`. Neither array is ever copied whole."""

    def __init__(self, actual: Array, desired: Array, dtypes: tuple[np.dtype[Any], ...]) -> None:
        self.actual, self.desired = np.broadcast_arrays(actual, desired)
        self._dtypes = dtypes
        # Following the layout in memory makes transposed and Fortran arrays as quick as C ones.
        strides = np.abs(self.actual.strides) + np.abs(self.desired.strides)
        self._axes = sorted(range(self.actual.ndim), key=lambda axis: -strides[axis])

    def __iter__(self) -> Iterator[Block]:
        """Yields (positions in the walk, actual, desired). The next step overwrites the pieces."""
        pieces = np.nditer(
            [self.actual.transpose(self._axes), self.desired.transpose(self._axes)],
            flags=["external_loop", "buffered", "zerosize_ok"],
            op_dtypes=self._dtypes,
            casting="unsafe",
            order="C",
            buffersize=BLOCK_ELEMENTS,
        )
        position = 0
        for actual, desired in pieces:
            yield range(position, position + len(actual)), actual, desired
            position += len(actual)

    def index(self, position: int) -> tuple[int, ...]:
        """The index, in the caller's arrays, of the element at a position of the walk."""
        walked = np.unravel_index(position, [self.actual.shape[axis] for axis in self._axes])
        return tuple(int(walked[self._axes.index(axis)]) for axis in range(self.actual.ndim))


class Scratch:
    """One buffer for a chain of operations on blocks. Fresh results would cost page faults and crowd the cache."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._dtypes: dict[np.ufunc, np.dtype[Any]] = {}

    def apply(self, operation: np.ufunc, *operands: Any) -> Array:
        """`operation(*operands)`, overwriting the last result. The last operand is a block; dtypes must not vary."""
        if operation not in self._dtypes:
            self._dtypes[operation] = operation(*operands).dtype
        dtype = self._dtypes[operation]
        size = len(operands[-1]) * dtype.itemsize
        if len(self._memory) < size:
            memory = np.empty(size + CACHE_LINE, np.uint8)
            self._memory = memory[-memory.ctypes.data % CACHE_LINE :]
        result: Array = operation(*operands, out=self._memory[:size].view(dtype))
        return result
