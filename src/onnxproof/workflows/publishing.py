"""Builds in a staging folder, and moves the result to where the user asked only after a pass."""

import filecmp
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import REPORT_NAME, Report, Untested, Verdict
from onnxproof.views.json_report import json_text
from onnxproof.workflows.reporting import sha256


class Destination:
    """The user's output folder. Entering makes the staging folder, and leaving removes what is left of it."""

    def __init__(self, output: Path, overwrite: bool) -> None:
        self.output, self._overwrite = Path(os.path.abspath(output.expanduser())), overwrite  # noqa: PTH100
        nearest = next(path for path in (self.output, *self.output.parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise OnnxproofError(f"{nearest} is a file. Give a folder as OUTPUT.")
        # The last step is a rename, which cannot leave a file system.
        parent = nearest.parent
        beside = nearest == self.output and parent.stat().st_dev == nearest.stat().st_dev and os.access(parent, os.W_OK)
        self.staging = (parent if beside else nearest) / f".onnxproof-{uuid.uuid4().hex[:12]}"

    def __enter__(self) -> Self:
        try:
            self.staging.mkdir()
        except OSError as error:
            raise OnnxproofError(
                f"Cannot write to {self.staging.parent}: {error.strerror}. Give another OUTPUT."
            ) from error
        return self

    def __exit__(self, *exception: object) -> None:
        with _uninterrupted():
            shutil.rmtree(self.staging, ignore_errors=True)

    def require_room(self, size: int) -> None:
        free = shutil.disk_usage(self.staging).free
        if free < size:
            raise OnnxproofError(
                f"The disk of {self.output} is too full: the export needs at least {size / 1e6:.0f} MB, "
                f"and {free / 1e6:.0f} MB are free. Free some space, or give an OUTPUT on another disk."
            )

    def require_no_conflict(self, graph_folder: str = "") -> None:
        """Against what is staged so far, and the files that are still to come."""
        coming = [Path(graph_folder, name + end) for name in names.GRAPH_FILES for end in ("", names.DATA_SUFFIX)]
        existing = [path for path in (*coming, Path(REPORT_NAME), *self._staged()) if self._would_replace(path)]
        if folders := [path for path in existing if (self.output / path).is_dir()]:
            raise OnnxproofError(f"{self.output / folders[0]} is a folder, where a file must go. Give another OUTPUT.")
        for folder in {self.output / parent for path in (*coming, *self._staged()) for parent in path.parents}:
            if folder.is_file():
                raise OnnxproofError(f"{folder} is a file, where a folder must go. Give another OUTPUT.")
        if existing and not self._overwrite:
            raise OnnxproofError(
                f"{self.output} already holds {existing[0].as_posix()}. Add --overwrite (overwrite=True in Python) "
                "to replace it, or give another OUTPUT."
            )

    def folder_for(self, verdict: Verdict) -> Path:
        return self.output if verdict in ("pass", "unverified") else self._failed_folder()

    def publish(self, report: Report) -> Report:
        """Returns the report, with the folder that it is in."""
        target = self.folder_for(report.verdict)
        stale = _written_by_us(target) if self._overwrite or target != self.output else set()
        graphs = {
            path.with_name(name) for path in self._staged() if path.suffix == ".onnx" for name in names.GRAPH_FILES
        }
        foreign = [
            Untested(what=path.as_posix(), why="it was in the folder already, and clients may prefer it; remove it")
            for path in sorted(graphs - stale - set(self._staged()))
            if (target / path).exists()
        ]
        report = report.model_copy(update={"folder": str(target), "untested": (*report.untested, *foreign)})
        # A folder is shared and moved, so its own report does not say where it once was.
        text = json_text(report.model_copy(update={"folder": None}))
        (self.staging / REPORT_NAME).write_text(text, encoding="utf-8")
        target.parent.mkdir(parents=True, exist_ok=True)
        with _uninterrupted():
            if not target.exists():
                self.staging.rename(target)
                return report
            staged = sorted(self._staged(), key=lambda path: path == Path(REPORT_NAME))
            for path in stale - set(staged):
                if target != self.output or ".onnx" in path.name:  # an old graph would mislead clients
                    (target / path).unlink()
                    with suppress(OSError):  # ONNX's tools would take an emptied folder for a case
                        if len(path.parts) > 1:
                            (target / path.parent).rmdir()
            for path in staged:
                if self._would_replace(path, target) or not (target / path).exists():
                    (target / path).parent.mkdir(parents=True, exist_ok=True)
                    (self.staging / path).replace(target / path)
        return report

    def _staged(self) -> list[Path]:
        return [path.relative_to(self.staging) for path in files_in(self.staging)]

    def _would_replace(self, path: Path, target: Path | None = None) -> bool:
        """A side file that is there already, as when OUTPUT is the checkpoint's own folder, replaces nothing."""
        old, new = (target or self.output) / path, self.staging / path
        return old.exists() and not (old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False))

    def _failed_folder(self) -> Path:
        """OUTPUT.failed, unless that holds something that an earlier failure did not put there."""
        inside = self.staging.parent == self.output
        first = self.output / "failed" if inside else self.output.with_name(f"{self.output.name}.failed")
        for folder in (first.with_name(f"{first.name}.{number}") if number else first for number in count()):
            present = {path.relative_to(folder) for path in files_in(folder)}
            if not folder.exists() or (folder.is_dir() and present <= _written_by_us(folder)):
                return folder
        raise AssertionError("count() has no end")


def files_in(folder: Path) -> Iterable[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _written_by_us(folder: Path) -> set[Path]:
    """The files that the folder's report lists and that are unchanged since."""
    with suppress(OnnxproofError):
        listed = {Path(record.path): record.sha256 for record in Report.load(folder / REPORT_NAME).files}
        present = {path.relative_to(folder) for path in files_in(folder)}
        return {
            Path(REPORT_NAME),
            *(path for path in present if path in listed and sha256(folder / path) == listed[path]),
        }
    return set()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C waits until the block is done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {
        each: signal.signal(each, lambda number, frame: caught.append(number))
        for each in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        if caught:
            signal.raise_signal(caught[0])
