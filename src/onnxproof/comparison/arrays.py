"""Tensors and saved files as NumPy arrays, and walks over two arrays in blocks that fit the processor's cache.

Nothing is unpickled, and data stays where it is if its format allows.
"""

import json
import math
import struct
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line

BLOCK_ELEMENTS = 64 * 1024
CACHE_LINE = 64

Positions = range | NDArray[np.intp]
Block = tuple[Positions, Array, Array]
LFS_POINTER = b"version https://git-lfs"
SIGNATURES = {".npy": b"\x93NUMPY", ".npz": b"PK\x03\x04"}
ZIP_MEMBER_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field that follow it
SAFETENSORS_DTYPES = {
    "BOOL": "?",
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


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


def read_arrays(path: Path) -> Arrays:
    """The arrays of a .npy, .npz, .safetensors or ONNX TensorProto .pb file. One without a name takes the file's."""
    start = _first_bytes(path)
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise OnnxproofError(f"'{path}' is not a file of arrays. Give one that ends in {', '.join(READERS)}.")
    if not start:
        raise OnnxproofError(f"'{path}' is empty. Save or download it again.")
    if start.startswith(LFS_POINTER):
        raise OnnxproofError(f"'{path}' is a Git LFS pointer, not the data. Fetch it with: git lfs pull")
    try:
        arrays = READERS[suffix](path)
    except MemoryError:
        raise OnnxproofError(f"'{path}' does not fit in memory. Save it as .npy or .safetensors.") from None
    except Exception as error:  # a damaged header surfaces as anything from SyntaxError to zlib.error
        raise OnnxproofError(_why_unreadable(path, start, error)) from error
    if not arrays:
        raise OnnxproofError(f"'{path}' holds no arrays. Check the code that saved it.")
    return arrays


def _first_bytes(path: Path) -> bytes:
    if path.is_dir():
        raise OnnxproofError(f"'{path}' is a folder. Name a file of arrays inside it.")
    try:
        with path.open("rb") as file:
            return file.read(len(LFS_POINTER))
    except OSError as error:
        raise OnnxproofError(f"Cannot open '{path}': {error.strerror}. Check the path.") from error


def _why_unreadable(path: Path, start: bytes, error: Exception) -> str:
    suffix = path.suffix.lower()
    for real_suffix, signature in SIGNATURES.items():
        if real_suffix != suffix and start.startswith(signature):
            return f"'{path}' is not a {suffix} file, but looks like a {real_suffix} file. If it is one, rename it."
    cause = first_line(error, limit=120).rstrip(".")
    if "Python objects" in cause or "allow_pickle" in cause:
        return f"'{path}' holds pickled Python objects, which could run code when read. Save numeric arrays instead."
    return f"'{path}' is cut short, damaged or not a {suffix} file of arrays ({cause}). Save or download it again."


def _read_npy(path: Path) -> Arrays:
    return {path.stem: np.asarray(npy_format.open_memmap(path, mode="r"))}


def _read_npz(path: Path) -> Arrays:
    with zipfile.ZipFile(path) as archive:
        content = np.asarray(np.memmap(path, mode="r"))
        return {
            member.filename.removesuffix(".npy"): _read_npz_member(archive, member, content)
            for member in archive.infolist()
        }


def _read_npz_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, content: Array) -> Array:
    with archive.open(member) as file:
        if member.compress_type == zipfile.ZIP_STORED and npy_format.read_magic(file) == (1, 0):
            shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
            if not dtype.hasobject and math.prod(shape) * dtype.itemsize > 0:
                lengths = ZIP_MEMBER_HEADER.unpack_from(content.data, member.header_offset)
                start = member.header_offset + ZIP_MEMBER_HEADER.size + sum(lengths)
                data = content[start + file.tell() : start + member.file_size]
                return data.view(dtype).reshape(shape, order="F" if fortran_order else "C")
        file.seek(0)
        return npy_format.read_array(file, allow_pickle=False)


def _read_safetensors(path: Path) -> Arrays:
    from safetensors import safe_open

    # The library checks the header against the file. Its NumPy reader copies, so the data is mapped here.
    with safe_open(path, framework="numpy") as checked:
        names = checked.keys()
    content = np.asarray(np.memmap(path, mode="r"))
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:data_start].tobytes())
    arrays = {}
    for name in names:
        entry = header[name]
        if entry["dtype"] not in SAFETENSORS_DTYPES:
            raise ValueError(f"the packed type {entry['dtype']} is not supported")
        start, end = entry["data_offsets"]
        data = content[data_start + start : data_start + end]
        arrays[name] = data.view(np.dtype(SAFETENSORS_DTYPES[entry["dtype"]])).reshape(entry["shape"])
    return arrays


def _read_tensor_proto(path: Path) -> Arrays:
    import onnx  # slow to import, and the other formats do without it

    tensor = onnx.TensorProto.FromString(path.read_bytes())
    # Protobuf parses other messages, a whole model for one, without complaint.
    if tensor.data_type == onnx.TensorProto.UNDEFINED or any(size < 0 for size in tensor.dims):
        raise ValueError("it is not an ONNX TensorProto")
    array = onnx.numpy_helper.to_array(tensor, base_dir=str(path.parent))
    return {str(tensor.name) or path.stem: array.astype(str) if array.dtype.hasobject else array}


READERS = {".npy": _read_npy, ".npz": _read_npz, ".safetensors": _read_safetensors, ".pb": _read_tensor_proto}
