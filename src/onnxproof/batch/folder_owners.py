"""Keeps each entry in the folder that it had. A derived name depends on the other entries, and those may change."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from onnxproof.batch.job import Job
from onnxproof.batch.job_folder import JobFolder
from onnxproof.batch.names import Names
from onnxproof.core.batch_summary import JobResult


def in_their_folders(jobs: Sequence[Job], output: Path) -> list[Job]:
    owners, names = dict(_owners(output)), Names()
    chosen = {index: job.name for index, job in enumerate(jobs) if job.named_by_user and names.take(job.name)}
    for with_same_options in (True, False):
        for index, job in enumerate(jobs):
            if index not in chosen:
                own = (name for name, last in owners.items() if _was(job, name, last, with_same_options))
                if name := next(filter(names.take, own), None):
                    chosen[index] = name
    for name in owners:
        names.take(name)
    return [replace(job, name=chosen.get(index) or names.derive(job.sources[-1])) for index, job in enumerate(jobs)]


def _owners(output: Path) -> Iterator[tuple[str, JobResult]]:
    """The last result in each folder that holds a report or an export."""
    for folder in map(JobFolder, sorted(output.iterdir())):
        if (record := folder.record()) and record.result and (folder.report.exists() or folder.model.exists()):
            yield folder.path.name, record.result


def _asked(result: JobResult) -> list[str]:
    return [result.command, *(os.path.normpath(source) for source in (result.model, result.onnx) if source)]


def _was(job: Job, name: str, last: JobResult, with_same_options: bool) -> bool:
    now, stem = job.result("pending", ""), Names().derive(job.sources[-1])
    return (
        _asked(now) == _asked(last)
        and (now.options == last.options or not with_same_options)
        and re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name) is not None
    )
