"""Keeps each entry in the folder that it had. A derived name depends on the other entries, and those may change."""

import os
import re
from collections import defaultdict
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
    for folder in map(JobFolder, sorted(output.iterdir())):
        if (record := folder.record()) and record.result and (folder.report.exists() or folder.model.exists()):
            yield folder.path.name, record.result


def _asked(result: JobResult) -> tuple[str, ...]:
    return result.command, *(os.path.normpath(source) for source in (result.model, result.onnx) if source)


def _is_derived_from(job: Job, name: str) -> bool:
    stem = Names().derive(job.sources[-1])
    return re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name) is not None
