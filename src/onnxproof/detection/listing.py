"""The files of one model, on this machine or on the Hub."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Evidence, HubLocation
from onnxproof.core.json_files import read_json_object


@dataclass(frozen=True)
class Listing:
    """`files` are relative, with forward slashes. `path_of` gives one of them on disk, downloading it if need be."""

    name: str
    files: tuple[str, ...]
    path_of: Callable[[str], Path]
    evidence: tuple[Evidence, ...]
    chosen: str | None = None  # the weights file that the user pointed at
    folder: Path | None = None
    location: HubLocation | None = None
    commit: str | None = None
    pipeline_tag: str | None = None

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """A JSON object of the model's; empty if there is no such file."""
        return read_json_object(self.path_of(name)) if name in self.files else {}


def is_hidden(file: str) -> bool:
    """Dot files, which include the `._*` twins that macOS leaves, and tools' own folders."""
    return any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in file.split("/"))


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def names_in(files: Iterable[str], folder: str = "") -> list[str]:
    """The names of the files directly in a folder; "" is the model's own."""
    return [name for parent, _, name in (file.rpartition("/") for file in files) if parent == folder]


def files_under(files: Iterable[str], folder: str) -> tuple[str, ...]:
    """The files at any depth of a folder, relative to it."""
    prefix = joined(folder, "")
    return tuple(file.removeprefix(prefix) for file in files if file.startswith(prefix))


def subfolders(files: Iterable[str]) -> list[str]:
    return sorted({file.rpartition("/")[0] for file in files} - {""})


def clean_subfolder(subfolder: str) -> str:
    return "/".join(part for part in subfolder.replace("\\", "/").split("/") if part not in ("", "."))
