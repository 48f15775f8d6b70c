"""Large outputs wait on disk, so that no process holds all of them."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.values import is_narrow

_LARGEST_IN_MEMORY = 1 << 20


@dataclass(frozen=True)
class Misdeclared:
    """An output whose `shape` is not as its graph declares."""

    graph: str
    output: str
    declared: tuple[int | str | None, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Spooled:
    """The outputs of each step of one case."""

    steps: tuple[dict[str, Array | Path], ...]
    misdeclared: tuple[Misdeclared, ...] = ()

    @classmethod
    def write(cls, steps: Iterable[Arrays], folder: Path) -> "Spooled":
        return cls(tuple({name: _store(array, folder) for name, array in step.items()} for step in steps))

    def output(self, name: str) -> list[Array]:
        """That output, from each step that has it."""
        stored = [step[name] for step in self.steps if name in step]
        return [np.load(item, mmap_mode="r") if isinstance(item, Path) else item for item in stored]

    def discard(self) -> None:
        for item in (item for step in self.steps for item in step.values()):
            if isinstance(item, Path):
                item.unlink(missing_ok=True)


def _store(array: Array, folder: Path) -> Array | Path:
    if array.nbytes <= _LARGEST_IN_MEMORY or array.dtype.hasobject or is_narrow(array.dtype):  # .npy cannot map those
        return array
    path = folder / f"{uuid.uuid4().hex}.npy"
    try:
        np.save(path, array)
    except OSError as error:  # it must not pass for a crash of the model that made the array
        advice = "Free some space, or set TMPDIR."
        raise OnnxproofError(f"Cannot keep large outputs in {folder} ({error}). {advice}") from error
    return path
