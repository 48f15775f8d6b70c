"""What has been read so far, held to the limits on size and count."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxproof.core.case import Sample
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import LFS_POINTER, lfs_pointer_error

MIB = 1 << 20
MOST_SAMPLES = 1000
MOST_BYTES = 1024 * MIB


@dataclass
class Intake:
    """The samples read so far. `notes` say whatever was decided about a file, so that nothing is guessed silently."""

    columns: Sequence[str] = ()  # as the user chose them
    samples: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _bytes: int = 0

    def add(self, path: Path, sample: Sample) -> None:
        self.require_room(path, 1)
        self.samples.append(sample)

    def require_room(self, path: Path, count: int) -> None:
        if len(self.samples) + count > MOST_SAMPLES:
            raise OnnxproofError(f"With {path}, the inputs hold over {MOST_SAMPLES} samples. Give a part of them.")

    def reserve(self, path: Path, size: int) -> None:
        """Counts the size that a header promises against the limit, before anything is unpacked."""
        self._bytes += size
        if self._bytes > MOST_BYTES:
            advice = "Give fewer or smaller ones."
            raise OnnxproofError(f"With {path}, the inputs take over {MOST_BYTES // MIB} MiB once unpacked. {advice}")


def require_content(path: Path, most_bytes: int = MOST_BYTES) -> None:
    size = path.stat().st_size
    if size > most_bytes:
        raise OnnxproofError(f"{path} is over {most_bytes // MIB} MiB, the limit for such a file. Give a part of it.")
    if not size:
        raise OnnxproofError(f"{path} is empty. Save it again, or leave it out.")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise lfs_pointer_error(path)
