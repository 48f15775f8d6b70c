"""Just enough of protobuf's wire format to read or write a large ONNX file without holding it or importing `onnx`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from mmap import mmap
from pathlib import Path

import numpy as np

from onnxproof.core.case import Array

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9
LARGEST_FILE = (1 << 31) - (1 << 24)  # protobuf's limit, less room for the fields around the weights
SMALLEST_EXTERNAL = 1024  # runtimes read shapes and axes from small tensors before they open the data file
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


@dataclass(frozen=True)
class Field:
    """`start` is where the field's tag begins; `body` and `end` bound its content."""

    number: int
    start: int
    body: int
    end: int


def fields(data: bytes | mmap, start: int, end: int) -> Iterator[Field]:
    """The fields of the message in that range. Raises ValueError where it is malformed or cut short."""
    while start < end:
        tag, body = _read_varint(data, start, end)
        kind = tag & 7
        if kind == _VARINT:
            stop = _read_varint(data, body, end)[1]
        elif kind == _SIZED:
            size, body = _read_varint(data, body, end)
            stop = body + size
        elif kind in (_FIXED64, _FIXED32):
            stop = body + (8 if kind == _FIXED64 else 4)
        else:
            raise ValueError(f"byte {start} does not begin a field")
        if stop > end:
            raise ValueError(f"it ends {stop - end} bytes too early")
        yield Field(tag >> 3, start, body, stop)
        start = stop


def is_ort_format(path: Path) -> bool:
    """Whether the file is no protobuf at all, but in ONNX Runtime's own format."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(8)[4:] == b"ORTM"
    return False


def header(number: int, size: int) -> bytes:
    """What precedes `size` bytes of content of that field."""
    return _varint(number << 3 | _SIZED) + _varint(size)


def _read_varint(data: bytes | mmap, start: int, end: int) -> tuple[int, int]:
    value = 0
    for index in range(start, min(start + 10, end)):
        value |= (data[index] & 0x7F) << 7 * (index - start)
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError(f"the number at byte {start} has no end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


@dataclass(frozen=True)
class StoredTensor:
    """Where a large weight's bytes are."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def mapped(self) -> Array:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
