"""Puts a new folder of cases in place of an earlier one, and of nothing else."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import MANIFEST_NAME
from onnxproof.saved_cases.manifest import read_manifest
from onnxproof.saved_cases.tensor_files import digest

_ADVICE = "Give --save-cases a new or empty folder."


def real_path(folder: Path) -> Path:
    # Path.expanduser raises for an unknown user, and Path.resolve for a loop of links.
    return Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111


def require_replaceable(folder: Path) -> None:
    folder = real_path(folder)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise OnnxproofError(f"{nearest} is a file. {_ADVICE}")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise OnnxproofError(f"{folder} is in use as a working folder or a mount point. Give a folder inside it.")
    for place in (folder.parent, folder) if nearest == folder else (nearest,):
        if not os.access(place, os.W_OK | os.X_OK):
            raise OnnxproofError(f"Cannot write to {place}. Give --save-cases another folder.")
    if strangers := sorted(set(folder.rglob("*")) - _saved_earlier(folder)):
        stranger = strangers[0].relative_to(folder).as_posix()
        raise OnnxproofError(f"{folder} holds {stranger}, which is no part of cases that onnxproof saved. {_ADVICE}")


def _saved_earlier(folder: Path) -> set[Path]:
    """The manifests, their files that are unchanged since, and the folders that hold them."""
    files: set[Path] = set()
    for path in folder.rglob(MANIFEST_NAME):
        with suppress(OnnxproofError):
            listed = {path.parent / name: sha256 for name, sha256 in read_manifest(path.parent).files.items()}
            files |= {path, *(file for file, sha256 in listed.items() if file.is_file() and digest(file) == sha256)}
    return {path for file in files for path in (file, *file.parents) if not path.is_symlink()}


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, which becomes `folder` if the block ends well."""
    folder = real_path(folder)
    staging, earlier = (folder.with_name(f".onnxproof-{uuid.uuid4().hex[:12]}") for _ in range(2))
    staging.mkdir(parents=True)
    try:
        yield staging
        require_replaceable(folder)  # again: much time has passed
        if folder.exists():
            folder.rename(earlier)
        staging.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
        for leftover in (staging, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
