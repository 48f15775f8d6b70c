"""What a file holds, without reading it again while the file system says that it is untouched."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from onnxproof.core.report import Record


class Stamp(Record):
    """`status` is the size and the times of the last write and the last change, which copying tools cannot set."""

    sha256: str
    status: tuple[int, int, int]


def stamp(path: Path, known: Stamp | None = None) -> Stamp:
    found = path.stat()
    status = found.st_size, found.st_mtime_ns, found.st_ctime_ns
    if known and known.status == status:
        return known
    with path.open("rb") as file:
        return Stamp(sha256=hashlib.file_digest(file, "sha256").hexdigest(), status=status)


def all_intact(folder: Path, stamps: Mapping[str, Stamp]) -> bool:
    try:
        return all(stamp(folder / name, known).sha256 == known.sha256 for name, known in stamps.items())
    except OSError:
        return False
