"""Where an export goes: built in a staging folder, it reaches OUTPUT only after a pass."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import (
    claim,
    exported_hashes,
    file_state,
    files_in,
    folders_holding,
    holds_only_an_export,
    is_writable,
    nearest_existing,
    numbered,
    real_path,
    unchanged_files,
    unused,
)
from onnxproof.core.report import MANIFEST_NAME, REPORT_NAME, Report, Untested, Verdict
from onnxproof.detection.files import is_side_file
from onnxproof.views.report_files import json_text

_ADVICE = "Give another OUTPUT."
_WEIGHTS = re.compile(r".*\.(safetensors|h5|keras|msgpack|ckpt|pth|pt2?)|.*model.*\.(bin|pb)")


class Destination:
    """The user's output folder. Entering locks it and makes the staging folder; leaving removes what is left."""

    def __init__(self, output: Path, overwrite: bool) -> None:
        self.output, self._overwrite = Path(os.path.abspath(output.expanduser())), overwrite  # noqa: PTH100
        self._first_seen: dict[Path, dict[Path, list[int] | None]] = {}
        self._stack = ExitStack()
        self._inputs: set[Path] = set()

    def __enter__(self) -> Self:
        self._workspace = self._stack.enter_context(claim(self.output, _ADVICE))
        self.staging = self._workspace.staging
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def spare(self, inputs: Iterable[Path]) -> None:
        """The run reads these files, so nothing is cleared from a folder that holds one."""
        self._inputs = folders_holding(inputs)

    def _holds_inputs(self, folder: Path) -> bool:
        return any(each.is_relative_to(real_path(folder)) for each in self._inputs)

    def require_room(self, size: int) -> None:
        free = shutil.disk_usage(self.staging).free
        if free < size:
            raise OnnxproofError(
                f"The disk of {self.output} is too full: the export needs about {size / 1e6:.0f} MB, "
                f"and {free / 1e6:.0f} MB are free. Free some space, or give an OUTPUT on another disk."
            )

    def require_no_conflict(self, graph_folder: str = "") -> None:
        """Refuse an OUTPUT that cannot take the files staged so far, or the graphs that will go in `graph_folder`."""
        graphs = [Path(graph_folder, name + end) for name in names.GRAPH_FILES for end in ("", names.DATA_SUFFIX)]
        self._require_free([*graphs, Path(REPORT_NAME), *self._staged()])

    def folder_for(self, verdict: Verdict) -> Path:
        """OUTPUT after a pass. Otherwise OUTPUT.failed, or the first of OUTPUT.failed.N that holds no user's file."""
        if verdict in ("pass", "unverified"):
            return self.output
        folders = numbered(self._workspace.beside(self.output, "failed"))
        return next(each for each in folders if holds_only_an_export(each) and not self._holds_inputs(each))

    def publish(self, report: Report) -> Report:
        """Move the staged files to the verdict's folder, and return the report with that folder in it.

        If they cannot go there, they are kept in OUTPUT.unpublished, and the error says so.
        """
        try:
            return self._commit(report, self.folder_for(report.verdict))
        except (OnnxproofError, OSError) as error:
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"Cannot write {error.filename2 or error.filename or self.output}: {error.strerror}."
            if not self._workspace.is_settled:
                raise OnnxproofError(
                    f"{cause} The old and the new files are in {self._workspace.path}. The next export to this OUTPUT "
                    "puts them in order."
                ) from error
            kept = unused(self._workspace.beside(self.output, "unpublished"))
            self._workspace.commit(kept)
            raise OnnxproofError(f"{cause} The finished export ({report.verdict}) is in {kept}.") from error

    def _commit(self, report: Report, target: Path) -> Report:
        self._stage_report(report)
        staged = {target / path: self.staging / path for path in self._staged()}
        ours = unchanged_files(target, exported_hashes(target))
        present = set(filter(os.path.lexists, staged))
        same = {path for path in present if path.name != REPORT_NAME and _is_same(path, staged[path])}
        if target == self.output:  # after the slow reading, so that this is the last moment
            self._require_free(path.relative_to(target) for path in staged if path not in same)
        else:
            present &= ours
        clears = (self._overwrite or target != self.output) and not self._holds_inputs(target)
        stale = _removable(target, ours, staged) if clears else set()
        untested = list(_leftovers(target, set(staged), stale))
        # A checkpoint's config stays the checkpoint's, even after --overwrite has rewritten it.
        theirs = sorted(path for path in present - ours if path in same or is_side_file(path.name))
        preexisting = tuple(path.relative_to(target).as_posix() for path in theirs)
        report = report.model_copy(
            update={"folder": str(target), "untested": (*report.untested, *untested), "preexisting": preexisting}
        )
        self._stage_report(report)
        self._workspace.commit(target, remove=stale | (present - same), skip=[staged[path] for path in same])
        return report

    def _stage_report(self, report: Report) -> None:
        # A folder is shared and moved, so its own report does not say where it once was.
        text = json_text(report.model_copy(update={"folder": None}))
        (self.staging / REPORT_NAME).write_text(text, encoding="utf-8")

    def _staged(self) -> list[Path]:
        return [path.relative_to(self.staging) for path in files_in(self.staging)]

    def _require_free(self, paths: Iterable[Path]) -> None:
        """A file with the same content is no conflict, as when OUTPUT is the checkpoint's own folder."""
        for path in paths:
            old, first_seen = self.output / path, self._state_when_first_seen(self.output / path)
            if _is_same(old, self.staging / path):
                continue
            folder = nearest_existing(old.parent)
            if not folder.is_dir():
                raise OnnxproofError(f"{folder} is a file, where a folder must go. {_ADVICE}")
            if not is_writable(folder) or folder.stat().st_dev != self.staging.stat().st_dev:
                raise OnnxproofError(f"Cannot write to {folder}: it is read-only, or on another disk. {_ADVICE}")
            if old.is_dir():
                raise OnnxproofError(f"{old} is a folder, where a file must go. {_ADVICE}")
            if file_state(old) not in (None, first_seen):
                raise OnnxproofError(f"{old} was written by something else during the export, and is not replaced.")
            if os.path.lexists(old) and not self._overwrite:
                raise OnnxproofError(
                    f"{self.output} already holds {path.as_posix()}. Add --overwrite (overwrite=True in Python) "
                    "to replace it, or give another OUTPUT."
                )

    def _state_when_first_seen(self, path: Path) -> list[int] | None:
        if path.parent not in self._first_seen:
            self._first_seen[path.parent] = {each: file_state(each) for each in path.parent.glob("*")}
        return self._first_seen[path.parent].get(path)


def require_apart(reports: Iterable[Path], output: Path) -> None:
    """Refuse a `--report` path that the export itself may write."""
    for path in reports:
        name = path.name.lower()
        is_taken = name in (REPORT_NAME, MANIFEST_NAME) or is_side_file(name)
        if real_path(output).is_relative_to(real_path(path)) or (
            is_taken and real_path(output) in real_path(path).parents
        ):
            raise OnnxproofError(f"The report {path} would replace a part of the export. Give --report another name.")


def _is_same(old: Path, new: Path) -> bool:
    filecmp.clear_cache()
    return old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)


def _leftovers(folder: Path, new: set[Path], stale: set[Path]) -> Iterator[Untested]:
    """The graphs and side files that stay beside the new ones, and that no check has seen."""
    beside = {path for parent in {each.parent for each in new} for path in parent.glob("*")}
    for path in sorted(beside - new - stale):
        name = path.relative_to(folder).as_posix()
        if path.name in names.GRAPH_FILES or is_side_file(path.name):
            yield Untested(what=name, why="it was in the folder already, and clients may prefer it; remove it")
        elif path.suffix == ".onnx":
            yield Untested(what=name, why="it was in the folder already; onnxproof verify checks it")


def _removable(folder: Path, ours: set[Path], staged: Iterable[Path]) -> set[Path]:
    """The earlier export's files that the new one lacks, and that no file of the user's needs."""
    going = ours.union(staged)
    stale = ours.difference(staged)
    # Older reports do not say which of their files were the checkpoint's own.
    beside = {path for parent in {folder, *(each.parent for each in stale)} for path in parent.glob("*")}
    if any(_WEIGHTS.fullmatch(path.name) for path in beside - going):
        stale = {path for path in stale if ".onnx" in path.name}
    return stale - {path.with_name(path.name + names.DATA_SUFFIX) for path in beside - going}
