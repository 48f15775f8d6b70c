"""The OUTPUT of a batch: a summary, and a folder for each job with a record of what a rerun may reuse or remove."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from onnxproof.batch.job import FolderNames, Job, Stamp, Survey, all_intact, stamp
from onnxproof.core import folders
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import JobResult, Record, Summary
from onnxproof.views.html_report import PAGE_MARK, summary_html
from onnxproof.views.report_files import is_report

SUMMARY_JSON, SUMMARY_HTML = "summary.json", "summary.html"
_RECORD = "onnxproof-job.json"


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Make OUTPUT, and hold it against other runs."""
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OnnxproofError(f"Cannot make the folder {output}: {error.strerror}. Give another OUTPUT.") from error
    with folders.claim(output, "Give another OUTPUT."):
        if os.path.lexists(output / SUMMARY_JSON):
            Summary.load(output / SUMMARY_JSON)
        page = output / SUMMARY_HTML
        if os.path.lexists(page) and not (page.is_file() and PAGE_MARK.encode() in page.read_bytes()):
            raise OnnxproofError(f"{page} is in the way, and no batch wrote it. Move it, or give another OUTPUT.")
        yield


def write_summary(summary: Summary, output: Path) -> None:
    folders.write_whole(output / SUMMARY_JSON, summary.model_dump_json(indent=1) + "\n")
    folders.write_whole(output / SUMMARY_HTML, summary_html(summary))


class JobRecord(Record):
    """A job's last result, with the files that it read and wrote. `fingerprint` is None if it cannot be reused."""

    format_version: Literal[1] = 1
    written: tuple[str, ...] = ()
    fingerprint: str | None = None
    result: JobResult | None = None
    inputs: dict[str, Stamp] = Field(default_factory=dict)
    outputs: dict[str, Stamp] = Field(default_factory=dict)


class JobFolder:
    """One job's folder in OUTPUT."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self.report, self.html, self.log = path / "report.json", path / "report.html", path / "log.txt"
        self._reports = (self.report, self.html, self.log)

    def record(self) -> JobRecord | None:
        try:
            return JobRecord.model_validate_json((self.path / _RECORD).read_bytes())
        except (OSError, ValueError):
            return None

    def finished_result(self, fingerprint: str | None) -> JobResult | None:
        """The result of an earlier run, if it still holds."""
        record = self.record()
        if not (fingerprint and record and record.result and record.fingerprint == fingerprint):
            return None
        needed = {name: known for name, known in record.outputs.items() if name != self.log.name}
        return record.result.model_copy(update={"reused": True}) if all_intact(self.path, needed) else None

    def begin(self) -> bool:
        """Make room for an attempt. Returns whether the export may replace what is in the model's folder."""
        record = self.record()
        in_the_way = [] if record else list(filter(os.path.lexists, (*self._reports, self.path / _RECORD, self.model)))
        if foreign := in_the_way or [path for path in (self.path, self.model) if path.is_symlink() or path.is_file()]:
            advice = "Move it, or give this entry another name."
            raise OnnxproofError(f"{foreign[0]} is in the way, and no batch wrote it. {advice}")
        self.path.mkdir(exist_ok=True)
        folders.clear_leftovers(self.path)
        listed = folders.exported_hashes(self.model)
        exported = folders.unchanged_files(self.model, listed)
        if edited := sorted(set(filter(os.path.lexists, map(self.model.joinpath, listed))) - exported):
            advice = "Move or remove it, or give this entry another name."
            raise OnnxproofError(f"{edited[0]} has changed since the batch wrote it. {advice}")
        record = (record or JobRecord()).model_copy(update={"fingerprint": None})
        self._save(record)
        # The last good export stays until a new one passes. Beside a user's files it must go first, since
        # the export is then not allowed to replace anything.
        all_ours = set(folders.files_in(self.model)) <= exported
        stale = set() if all_ours else exported
        for failed in self.path.glob("model.failed*"):
            if folders.holds_only_an_export(failed):
                stale.update(folders.files_in(failed))
        for path in filter(os.path.lexists, self._reports):
            if self._is_ours(path, record):
                stale.add(path)
            else:
                path.rename(folders.unused(path.with_stem(f"{path.stem}.edited")))
        with folders.claim(self.model, "Give this entry another name.") as workspace:
            workspace.commit(self.path, remove=stale)
        self._save(record.model_copy(update={"outputs": {}}))
        return all_ours

    def finish(self, result: JobResult, survey: Survey, lasting: bool) -> None:
        """`lasting` says whether a rerun may reuse the result."""
        outputs = list(self._reports)
        if result.folder:
            outputs += map((folder := self.path.parent / result.folder).joinpath, folders.exported_hashes(folder))
        stamps = {path.relative_to(self.path).as_posix(): stamp(path) for path in outputs if path.is_file()}
        written, fingerprint = tuple(sorted(stamps)), survey.fingerprint if lasting else None
        record = JobRecord(
            written=written, fingerprint=fingerprint, result=result, inputs=survey.inputs, outputs=stamps
        )
        self._save(record)

    def link(self, path: Path) -> str | None:
        """Relative to the summary; None if there is no such file."""
        return path.relative_to(self.path.parent).as_posix() if path.exists() else None

    def _is_ours(self, path: Path, record: JobRecord) -> bool:
        """A job that was stopped has recorded no hash of its log or reports."""
        if path.is_symlink() or not path.is_file():
            return False
        known = record.outputs.get(path.name)
        return folders.sha256(path) == known.sha256 if known else path == self.log or is_report(path)

    def _save(self, record: JobRecord) -> None:
        folders.write_whole(self.path / _RECORD, record.model_dump_json(indent=1))


def in_their_folders(jobs: Sequence[Job], output: Path) -> list[Job]:
    """The jobs with their names. Each keeps the folder that it had, though the other entries may have changed."""
    owners, names = dict(_owners(output)), FolderNames()
    chosen = {index: job.name for index, job in enumerate(jobs) if job.name and names.take(job.name)}
    by_request = defaultdict(list)
    for name, last in owners.items():
        by_request[_asked(last)].append(name)
    for with_same_options in (True, False):
        for index, job in enumerate(jobs):
            if index not in chosen:
                now = job.result("pending", "")
                own = (
                    name
                    for name in by_request[_asked(now)]
                    if _is_derived_from(job, name) and (owners[name].options == now.options or not with_same_options)
                )
                if name := next(filter(names.take, own), ""):
                    chosen[index] = name
    for name in owners:
        names.take(name)
    return [replace(job, name=chosen.get(index) or names.derive(job.sources[-1])) for index, job in enumerate(jobs)]


def _owners(output: Path) -> Iterator[tuple[str, JobResult]]:
    """The last result in each folder that holds a report or an export."""
    for folder in map(JobFolder, sorted(output.glob("*"))):
        if (record := folder.record()) and record.result and (folder.report.exists() or folder.model.exists()):
            yield folder.path.name, record.result


def _asked(result: JobResult) -> tuple[str, ...]:
    return result.command, *(os.path.normpath(source) for source in (result.model, result.onnx) if source)


def _is_derived_from(job: Job, name: str) -> bool:
    stem = FolderNames().derive(job.sources[-1])
    return re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name) is not None
