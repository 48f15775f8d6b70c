"""One job's folder in OUTPUT, and the record of which files in it are ours."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from onnxproof.batch.stamps import Stamp, all_intact, stamp
from onnxproof.batch.survey import Survey
from onnxproof.core.batch_summary import JobResult
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import REPORT_NAME, Record, Report

_RECORD = "onnxproof-job.json"


class JobRecord(Record):
    """`written` is every file that some run wrote and that is still there; `outputs` are those of `result`."""

    format_version: Literal[1] = 1
    written: tuple[str, ...] = ()
    fingerprint: str | None = None
    result: JobResult | None = None
    inputs: dict[str, Stamp] = Field(default_factory=dict)
    outputs: dict[str, Stamp] = Field(default_factory=dict)


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self.report, self.html, self.log = path / "report.json", path / "report.html", path / "log.txt"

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
        return record.result.model_copy(update={"reused": True}) if all_intact(self.path, record.outputs) else None

    def begin(self) -> bool:
        """Make room for an attempt. Returns whether the export may replace what is in the model's folder."""
        record = self.record()
        reports = (self.report, self.html, self.log)
        in_the_way = [] if record else list(filter(os.path.lexists, (*reports, self.path / _RECORD, self.model)))
        if foreign := in_the_way or [path for path in (self.path, self.model) if path.is_symlink() or path.is_file()]:
            raise OnnxproofError(
                f"{foreign[0]} is in the way, and no batch wrote it. Move it, or give this entry another name."
            )
        self.path.mkdir(exist_ok=True)
        self.remove_staging()
        ours = self._ours(record)
        self._save((record or JobRecord()).model_copy(update={"written": self._names(ours), "fingerprint": None}))
        # The last good export stays until a new one passes. Beside a user's files it must go first, since
        # the export is then not allowed to replace anything.
        all_ours = set(_files_in(self.model)) <= ours
        for path in (*reports, *(path for path in ours if not (all_ours and path.is_relative_to(self.model)))):
            path.unlink(missing_ok=True)
            for parent in path.parents[: len(path.relative_to(self.path).parts) - 1]:
                with suppress(OSError):
                    parent.rmdir()
        return all_ours

    def finish(self, result: JobResult, survey: Survey, lasting: bool) -> None:
        """`lasting` says whether a rerun may reuse the result."""
        ours = self._ours(self.record())
        exported = [path for path in ours if result.folder and path.is_relative_to(self.path.parent / result.folder)]
        outputs = [self.report, self.html, *exported] if lasting else []
        self._save(
            JobRecord(
                written=self._names(ours),
                fingerprint=survey.fingerprint if lasting else None,
                result=result,
                inputs=survey.inputs,
                outputs={path.relative_to(self.path).as_posix(): stamp(path) for path in outputs},
            )
        )

    def remove_staging(self) -> None:
        """What an export that was killed could not remove itself."""
        if self.record():
            for staging in self.path.glob(".onnxproof-" + "[0-9a-f]" * 12):
                shutil.rmtree(staging, ignore_errors=True)

    def link(self, path: Path) -> str | None:
        """Relative to the summary; None if there is no such file."""
        return path.relative_to(self.path.parent).as_posix() if path.exists() else None

    def _ours(self, record: JobRecord | None) -> set[Path]:
        """An export's own report lists its files, even if the batch was stopped before it could record them."""
        listed = {self.path / name for name in record.written} if record else set()
        for report in (self.model / REPORT_NAME, *self.path.glob(f"model.failed*/{REPORT_NAME}")):
            with suppress(OnnxproofError):
                listed |= {report, *(report.parent / file.path for file in Report.load(report).files)}
        return listed & set(_files_in(self.path))

    def _names(self, paths: set[Path]) -> tuple[str, ...]:
        return tuple(sorted(path.relative_to(self.path).as_posix() for path in paths))

    def _save(self, record: JobRecord) -> None:
        write_whole(self.path / _RECORD, record.model_dump_json(indent=1))


def write_whole(path: Path, text: str) -> None:
    """A reader, or a run after a crash, sees the old text or the new."""
    partial = path.with_name(f".onnxproof-partial-{path.name}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _files_in(folder: Path) -> list[Path]:
    """Links to folders are not followed."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
