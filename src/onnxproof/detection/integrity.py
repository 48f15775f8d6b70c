"""Spotting damaged files from their first and last bytes, before a library trips over them."""

import json
import zipfile
from pathlib import Path
from typing import BinaryIO

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import LFS_POINTER, lfs_pointer_error, read_json

_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit
_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
_HDF5_START = b"\x89HDF"


def check_side_file(path: Path) -> None:
    if path.suffix == ".json":
        read_json(path)
    else:
        _read_start(path)


def check_weights_file(path: Path) -> None:
    start = _read_start(path)
    if not start:
        problem: str | None = "is empty"
    elif start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        problem = "is a web page, not weights"
    elif path.suffix == ".safetensors":
        with path.open("rb") as file:
            problem = _safetensors_problem(file, path.stat().st_size)
    elif start.startswith(_ZIP_START):
        problem = None if zipfile.is_zipfile(path) else "is truncated: the end of its archive is missing"
    elif path.suffix in (".bin", ".pt", ".pth", ".ckpt") and not start.startswith(_PICKLE_START):
        problem = "is not a PyTorch weights file"
    elif path.suffix in (".h5", ".hdf5", ".keras") and not start.startswith(_HDF5_START):
        problem = "is not a Keras or HDF5 file"
    else:
        problem = None
    if problem:
        raise OnnxproofError(f"{path} {problem}. Delete it, and copy or download it again.")


def _read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        cause = "it is a link to something that does not exist" if not path.exists() else error.strerror
        raise OnnxproofError(f"Cannot read {path}: {cause}. Copy or download it again.") from error
    if start.startswith(LFS_POINTER):
        raise lfs_pointer_error(path)
    return start


def _safetensors_problem(file: BinaryIO, size: int) -> str | None:
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > _MAX_SAFETENSORS_HEADER:
        return "is not a safetensors file"
    if size < 8 + header_size:
        return f"is truncated: it ends inside its header, after {size:,} bytes"
    try:
        header = json.loads(file.read(header_size))
        ends = [int(entry["data_offsets"][1]) for name, entry in header.items() if name != "__metadata__"]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return "is damaged: its header cannot be read"
    expected = 8 + header_size + max(ends, default=0)
    if size == expected:
        return None
    return f"is {'truncated' if size < expected else 'damaged'}: it has {size:,} bytes, and should have {expected:,}"
