"""A graph's weights as the numbers that they stand for, read a few rows at a time.

The original's process imports this, so it does without onnx.
"""

from dataclasses import dataclass
from math import prod

import ml_dtypes
import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.values import stored_bits
from onnxproof.core.wire import StoredTensor


@dataclass(frozen=True)
class Constant:
    """A tensor in memory or in a file, after the reshaping and transposing that the graph applies to it."""

    source: StoredTensor | Array
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.source.dtype

    def rows(self, start: int = 0, stop: int | None = None) -> Array:
        """That part of the first axis. A scalar has one row."""
        shape, source = self.shape or (1,), self.source
        if isinstance(source, StoredTensor) and (bits := stored_bits(source.dtype)) in (2, 4):
            packed = StoredTensor(source.path, source.offset, (-(-prod(shape) * bits // 8),), _BYTE)
            rows, width = range(shape[0])[start:stop], prod(shape[1:])
            codes = _unpacked(packed.mapped(), bits, rows.start * width, rows.stop * width)
            return codes.view(source.dtype).reshape(-1, *shape[1:])
        values = np.asarray(source.mapped()) if isinstance(source, StoredTensor) else source
        return (values.transpose(self.axes) if self.axes else values).reshape(shape)[start:stop]


@dataclass(frozen=True)
class Packed:
    """A matrix of unsigned codes of a few `bits`, in bytes whose rows may be padded."""

    bytes: Constant
    bits: int
    shape: tuple[int, int]

    def rows(self, start: int = 0, stop: int | None = None) -> Array:
        packed = Constant(self.bytes.source, (self.shape[0], prod(self.bytes.shape) // self.shape[0])).rows(start, stop)
        codes = _unpacked(packed.ravel(), self.bits, 0, packed.size * 8 // self.bits)
        return codes.reshape(len(packed), -1)[:, : self.shape[1]]


_BYTE = np.dtype(np.uint8)


def _unpacked(packed: Array, bits: int, start: int, stop: int) -> Array:
    each = 8 // bits
    part = packed[start // each : -(-stop // each)]
    codes = np.empty((len(part), each), np.uint8)
    for index in range(each):
        codes[:, index] = part >> (index * bits) & ((1 << bits) - 1)
    return codes.ravel()[start % each :][: stop - start]


@dataclass(frozen=True)
class Scaling:
    """How codes become numbers: by one scale and zero point for all, for each index of `axis`, or for each `block`."""

    scale: Constant
    zero_point: Constant | Packed | int = 0
    axis: int = 0
    block: int = 0

    def input_axis(self, rank: int) -> int | None:
        """That of a matrix's input channels, as far as the scales tell: blocks run along it, and channels across it."""
        if rank != 2 or prod(self.scale.shape) == 1:
            return None
        return self.axis % 2 if self.block else 1 - self.axis % 2

    def spread(self, parameter: Constant | Packed, shape: tuple[int, ...], start: int, stop: int) -> Array:
        """The scale or zero point for those rows of a weight, ready to broadcast."""
        if prod(parameter.shape) == 1:
            return parameter.rows().astype(np.float32).reshape(())
        axis = self.axis % len(shape)
        if not self.block:
            values = parameter.rows().astype(np.float32).reshape(shape[axis], *(1,) * (len(shape) - axis - 1))
            return values if axis else values[start:stop]
        if not axis:
            first = start // self.block
            values = parameter.rows(first, -(-stop // self.block)).astype(np.float32)
            return values[np.arange(start, stop) // self.block - first]
        values = parameter.rows(start, stop).astype(np.float32).repeat(self.block, axis)
        return values[(*(slice(None),) * axis, slice(shape[axis]))]


@dataclass(frozen=True)
class Block:
    """Some values of a weight. `step` is the gap to the next value that could be stored, and 0 for a float weight.

    `side` is 1 where a code is the largest that there is, and -1 where it is the smallest, with the sign of its scale.
    """

    values: Array
    step: Array
    side: Array

    def reshaped(self, shape: tuple[int, int]) -> "Block":
        return Block(*(np.broadcast_to(each, self.values.shape).reshape(shape) for each in vars(self).values()))

    def __getitem__(self, key: object) -> "Block":
        return Block(*(each[key] for each in vars(self).values()))


@dataclass(frozen=True)
class GraphWeight:
    """One weight of the file `graph`. `place` is the name that the graph's float form reads it by, as a `dtype`.

    `names` may be its key in a checkpoint, the likeliest first.
    """

    graph: str
    place: str
    names: tuple[str, ...]
    codes: Constant | Packed
    dtype: np.dtype[np.generic]
    scaling: Scaling | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def epsilon(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).eps)

    def read(self, start: int = 0, stop: int | None = None) -> Block:
        shape, scaling = self.shape or (1,), self.scaling
        stop = shape[0] if stop is None else min(stop, shape[0])
        codes, zero = self.codes.rows(start, stop), np.zeros((), np.float32)
        values = codes.astype(np.float32, copy=False)
        if scaling is None:
            return Block(values, zero, zero)
        scale, point = scaling.spread(scaling.scale, shape, start, stop), scaling.zero_point
        if "int" in codes.dtype.name:
            info = ml_dtypes.iinfo(codes.dtype)
            high: float = (1 << self.codes.bits) - 1 if isinstance(self.codes, Packed) else info.max
            # Symmetric quantisers leave the lowest signed code unused.
            low, step = float(info.min + bool(info.min)), abs(scale)
        else:
            floats = ml_dtypes.finfo(codes.dtype)
            low, high = float(floats.min), float(floats.max)
            step = abs(scale) * np.maximum(abs(values) * float(floats.eps), float(floats.smallest_subnormal))
        side = ((values >= high).view(np.int8) - (values <= low).view(np.int8)) * np.sign(scale)
        values = values - (point if isinstance(point, int) else scaling.spread(point, shape, start, stop))
        return Block(values * scale, step, side)
