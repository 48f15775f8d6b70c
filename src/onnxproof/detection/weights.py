"""Chooses the one set of weights that will be loaded, and spots damaged files before a library trips over them."""

import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from onnxproof.core.checkpoint import Framework, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import LFS_POINTER, lfs_pointer_error, read_json
from onnxproof.core.text import some_of
from onnxproof.detection.library import part_folders
from onnxproof.detection.listing import (
    Listing,
    StandardName,
    files_under,
    framework_of_file,
    joined,
    names_in,
    onnx_graphs,
    standard_name,
)

_REDUCED_GRAPH = re.compile(r"[_.-](quantized|quant|b?fp?16|q?u?int[48]|q[248]|bnb4|O[1-4]).*(?=\.onnx$)")
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit
_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
_HDF5_START = b"\x89HDF"


@dataclass(frozen=True)
class Weights:
    files: tuple[str, ...]
    variant: str | None = None


def choose_weights(listing: Listing, framework: Framework, library: Library) -> Weights:
    """The files to load, if there are any of that framework. Shards are those that the index names, present or not."""
    if framework == "onnx":
        return Weights(_graphs(listing))
    if library == "tensorflow":
        variables = [joined("variables", file) for file in files_under(listing.files, "variables")]
        return Weights(("saved_model.pb", *variables) if "saved_model.pb" in listing.files else ())
    sets = {folder: _standard_sets(listing, folder, framework) for folder in part_folders(listing, library)}
    if listing.chosen and framework_of_file(listing.chosen) == framework:
        if (chosen := standard_name(listing.chosen)) is None:
            return Weights((listing.chosen,))
        sets[""] = [chosen]
    variant = _needed_variant(listing, sets)
    files: list[str] = []
    for folder, found in sets.items():
        if usable := [name for wanted in (variant, None) for name in found if name.variant == wanted]:
            files += _files_of(listing, folder, usable[0])
    return Weights(tuple(files), variant) if files else Weights(_sole_file(listing, framework))


def _standard_sets(listing: Listing, folder: str, framework: Framework) -> list[StandardName]:
    found = {standard for name in names_in(listing.files, folder) if (standard := standard_name(name))}
    return sorted((name for name in found if name.framework == framework), key=lambda name: (name.rank, name.single))


def _needed_variant(listing: Listing, sets: dict[str, list[StandardName]]) -> str | None:
    """The variant to load, such as fp16. One is used only where some part of the model has no plain weights."""
    lacking = {folder: found for folder, found in sets.items() if found and all(name.variant for name in found)}
    if not lacking:
        return None
    shared = set.intersection(*({name.variant for name in found} for found in lacking.values()))
    if len(shared) == 1:
        return shared.pop()
    files = [joined(folder, name.single) for folder, found in lacking.items() for name in found]
    raise OnnxproofError(
        f"{listing.name} has several variants of its weights ({some_of(files, 4)}) and no plain one. "
        f"Give the {'URL' if listing.location else 'path'} of the file that you mean."
    )


def _files_of(listing: Listing, folder: str, standard: StandardName) -> list[str]:
    names = names_in(listing.files, folder)
    if standard.single in names:
        return [joined(folder, standard.single)]
    weight_map = listing.config(joined(folder, standard.index)).get("weight_map")
    if isinstance(weight_map, dict) and weight_map:
        return sorted({joined(folder, str(shard)) for shard in weight_map.values()})
    return [joined(folder, name) for name in names if name != standard.index and standard_name(name) == standard]


def _sole_file(listing: Listing, framework: Framework) -> tuple[str, ...]:
    """Weights under a name of the user's own."""
    found = [name for name in names_in(listing.files) if framework_of_file(name) == framework]
    if len(found) > 1:
        raise OnnxproofError(
            f"{listing.name} has several weights files ({some_of(found, 4)}). "
            f"Give the {'URL' if listing.location else 'path'} of the one that you mean."
        )
    return tuple(found)


def _graphs(listing: Listing) -> tuple[str, ...]:
    """The graphs, without the reduced or optimised copies of any that is there in full."""
    if listing.chosen:
        return (listing.chosen,) if listing.chosen.lower().endswith(".onnx") else ()
    graphs = onnx_graphs(listing.files)
    return tuple(graph for graph in graphs if (plain := _REDUCED_GRAPH.sub("", graph)) == graph or plain not in graphs)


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
