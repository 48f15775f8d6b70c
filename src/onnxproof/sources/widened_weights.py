"""Large half-precision checkpoints, rewritten in float32 on disk.

A library maps a float32 file instead of copying it. The system can then drop those pages when the runtime needs the
room, which it cannot do with weights that were widened in memory.
"""

import json
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

_SMALLEST_WORTH_IT = 1 << 29
_BLOCK_BYTES = 1 << 21
_HALVES = ("BF16", "F16")
_METADATA = "__metadata__"


def worth_widening(files: list[Path], scratch: Path) -> bool:
    if not all(file.suffix == ".safetensors" for file in files):
        return False
    size = sum(file.stat().st_size for file in files)
    # Twice the size for the copy, and as much again for an export on the same disk.
    if size < _SMALLEST_WORTH_IT or shutil.disk_usage(scratch).free < 5 * size:
        return False
    with files[0].open("rb") as file:
        kinds = {entry["dtype"] for name, entry in _header(file).items() if name != _METADATA}
    return not kinds.isdisjoint(_HALVES) and kinds <= {*_HALVES, "F32", "I64", "BOOL"}


def size_in_float32(file: Path) -> int:
    """Only safetensors say cheaply which weights are halves. Any other file counts as it is."""
    if file.suffix != ".safetensors":
        return file.stat().st_size
    with file.open("rb") as opened:
        tensors = [entry for name, entry in _header(opened).items() if name != _METADATA]
    halves = (entry["data_offsets"] for entry in tensors if entry.get("dtype") in _HALVES)
    return file.stat().st_size + sum(end - start for start, end in halves)


def widen(source: Path, target: Path) -> None:
    with source.open("rb") as old, target.open("wb") as new, ThreadPoolExecutor(1) as writer:
        header = _header(old)
        body, position = old.tell(), 0
        tensors = sorted(
            (entry for name, entry in header.items() if name != _METADATA), key=lambda e: e["data_offsets"]
        )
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


def _header(file: IO[bytes]) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    return header


def _as_float32(block: bytes, dtype: str) -> bytes | memoryview:
    if dtype == "BF16":
        return memoryview(np.left_shift(np.frombuffer(block, "<u2"), 16, dtype="<u4"))
    return np.frombuffer(block, "<f2").astype("<f4").data if dtype == "F16" else block
