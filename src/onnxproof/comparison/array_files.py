"""Reads saved arrays. Nothing is unpickled, and data stays on disk where the format allows."""

import json
import math
import struct
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format

from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line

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
