"""A checkpoint as its library should see it: JSON in plain UTF-8, and large weights in float32.

A library maps a float32 file instead of copying it. The system can then drop those pages when the runtime needs the
room, which it cannot do with weights that were widened in memory.
"""

import json
import shutil
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.json_files import as_plain_utf8
from onnxproof.detection.files import side_file_paths

ADAPTER_FOLDER = "adapter"
_SMALLEST_WORTH_IT = 1 << 29
_BLOCK_BYTES = 1 << 21
_HALVES = ("BF16", "F16")


def readable_folder(checkpoint: Checkpoint, scratch: Path) -> Path:
    """The checkpoint's folder, or a folder of links to it in which some files are replaced."""
    own = _own_folder(checkpoint, scratch)
    if (base := checkpoint.base) is None:
        return own
    # The base's weights with the side files of both. Libraries fetch a base by themselves if they see the adapter.
    view, inherited = Path(tempfile.mkdtemp(dir=scratch)), _own_folder(base, scratch)
    links = {name: inherited / name for name in base.files if name in base.weights or ".index." in name}
    links |= {name: own / name for name in checkpoint.weights[1:]}  # the later stages of a sentence-transformers model
    for name, path in side_file_paths(checkpoint).items():
        links[name] = (own if checkpoint.folder and path == checkpoint.folder / name else inherited) / name
    for name, target in (links | {ADAPTER_FOLDER: own}).items():
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        _link(view / name, target.absolute())
    return view


def _own_folder(checkpoint: Checkpoint, scratch: Path) -> Path:
    folder = checkpoint.folder
    assert folder
    present = [name for name in checkpoint.files if (folder / name).is_file()]
    recoded = {name: text for name in present if (text := as_plain_utf8(folder / name)) is not None}
    widened = checkpoint.weights if worth_widening([folder / name for name in checkpoint.weights], scratch) else ()
    if not recoded and not widened:
        return folder
    view = Path(tempfile.mkdtemp(dir=scratch))
    for name in present:
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        if name in recoded:
            (view / name).write_bytes(recoded[name])
        elif name in widened:
            widen(folder / name, view / name)
        else:
            _link(view / name, (folder / name).resolve())
    return view


def _link(place: Path, target: Path) -> None:
    """Windows allows symbolic links only with a privilege, and a hard link cannot leave its drive."""
    try:
        place.symlink_to(target, target.is_dir())
    except OSError:
        if target.is_dir():
            place.mkdir()
            for file in filter(Path.is_file, target.iterdir()):
                _link(place / file.name, file)
            return
        try:
            place.hardlink_to(target.resolve())
        except OSError:
            shutil.copyfile(target, place)


def worth_widening(files: list[Path], scratch: Path) -> bool:
    if not all(file.suffix == ".safetensors" for file in files):
        return False
    size = sum(file.stat().st_size for file in files)
    # Twice the size for the copy, and as much again for an export on the same disk.
    if size < _SMALLEST_WORTH_IT or shutil.disk_usage(scratch).free < 5 * size:
        return False
    with files[0].open("rb") as file:
        kinds = {entry["dtype"] for entry in _tensors(_header(file))}
    return not kinds.isdisjoint(_HALVES) and kinds <= {*_HALVES, "F32", "I64", "BOOL"}


def size_in_float32(file: Path) -> int:
    """A file's size once widened. Only safetensors say cheaply which weights are halves; others count as they are."""
    if file.suffix != ".safetensors":
        return file.stat().st_size
    with file.open("rb") as opened:
        tensors = _tensors(_header(opened))
    halves = (entry["data_offsets"] for entry in tensors if entry.get("dtype") in _HALVES)
    return file.stat().st_size + sum(end - start for start, end in halves)


def widen(source: Path, target: Path) -> None:
    """Rewrites a safetensors file with its half-precision weights in float32, a block at a time."""
    with source.open("rb") as old, target.open("wb") as new, ThreadPoolExecutor(1) as writer:
        header = _header(old)
        body, position = old.tell(), 0
        tensors = sorted(_tensors(header), key=lambda entry: entry["data_offsets"])
        spans = [(entry["dtype"], *entry["data_offsets"]) for entry in tensors]
        for entry, (dtype, start, end) in zip(tensors, spans, strict=True):
            size = (end - start) * (2 if dtype in _HALVES else 1)
            entry.update(dtype="F32" if dtype in _HALVES else dtype, data_offsets=[position, position + size])
            position += size
        text = json.dumps(header).encode()
        text += b" " * (-(len(text) + 8) % 64)
        writing = writer.submit(new.write, struct.pack("<Q", len(text)) + text)
        for dtype, start, end in spans:
            old.seek(body + start)
            for offset in range(start, end, _BLOCK_BYTES):
                block = _as_float32(old.read(min(_BLOCK_BYTES, end - offset)), dtype)
                writing.result()
                writing = writer.submit(new.write, block)
        writing.result()


def _header(file: IO[bytes]) -> Any:
    return json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))


def _tensors(header: dict[str, Any]) -> list[dict[str, Any]]:
    return [entry for name, entry in header.items() if name != "__metadata__"]


def _as_float32(block: bytes, dtype: str) -> bytes | memoryview:
    if dtype == "BF16":
        return memoryview(np.left_shift(np.frombuffer(block, "<u2"), 16, dtype="<u4"))
    return np.frombuffer(block, "<f2").astype("<f4").data if dtype == "F16" else block
