"""Puts a new folder of cases in place of an earlier one, and of nothing else."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import (
    claim,
    clear_leftovers,
    exported_hashes,
    files_in,
    is_writable,
    nearest_existing,
    unchanged_files,
)
from onnxproof.core.folders import real_path as real_path
from onnxproof.core.report import MANIFEST_NAME, REPORT_NAME
from onnxproof.saved_cases.manifest import read_manifest

_ADVICE = "Give --save-cases a new or empty folder."


def require_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but unchanged cases from an earlier run."""
    folder = real_path(folder)
    if not (nearest := nearest_existing(folder)).is_dir():
        raise OnnxproofError(f"{nearest} is a file. {_ADVICE}")
    if folder == Path.cwd():
        raise OnnxproofError(f"{folder} is the working folder. Give --save-cases a folder inside it.")
    clear_leftovers(folder.parent)
    _earlier_cases(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Lock `folder`, and yield an empty staging folder. Any files in it replace the cases if the block ends well."""
    folder = real_path(folder)
    with claim(folder, _ADVICE, purpose="cases") as workspace:
        require_replaceable(folder)
        yield workspace.staging
        if files_in(workspace.staging):
            # By now the export may be in the same folder, or in one inside it.
            exports = [path.parent for path in files_in(folder) if path.name == REPORT_NAME]
            exported = {place / name for place in exports for name in exported_hashes(place)}
            workspace.commit(folder, remove=_earlier_cases(folder, exported))


def _earlier_cases(folder: Path, allowed: Collection[Path] = ()) -> set[Path]:
    """The manifests and their unchanged files. Raises if there is any other file that is not `allowed`."""
    present, ours = set(files_in(folder)).difference(allowed), set()
    for path in present:
        if path.name == MANIFEST_NAME:
            with suppress(OnnxproofError):
                ours |= {path, *unchanged_files(path.parent, read_manifest(path.parent).files)}
    if strangers := sorted(present - ours):
        stranger = strangers[0].relative_to(folder).as_posix()
        raise OnnxproofError(f"{folder} holds {stranger}, which is no part of cases that onnxproof saved. {_ADVICE}")
    for place in {nearest_existing(folder), *(path.parent for path in ours)}:
        if not is_writable(place):
            raise OnnxproofError(f"Cannot write to {place}. {_ADVICE}")
    return ours
