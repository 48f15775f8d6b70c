"""A batch from start to end: survey the jobs, reuse what holds, run the rest, and keep the summary current."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from onnxproof.batch.job import Job, library_versions, survey
from onnxproof.batch.output_folder import JobFolder, claimed, in_their_folders, write_summary
from onnxproof.batch.ray_session import ray_session, require_ray
from onnxproof.batch.task import JobTask, run_task
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import JobResult, Summary
from onnxproof.core.text import Progress
from onnxproof.processes.limits import available_cores, available_memory


@dataclass(frozen=True)
class BatchOptions:
    """`timeout` and `token` are for the entries that have none of their own."""

    jobs: int | None = None
    timeout: float | None = None
    ray: str | None = None
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for flag, value in (("--jobs", self.jobs), ("--timeout", self.timeout)):
            if value is not None and not value > 0:
                raise OnnxproofError(f"{flag} is {value:g}. Give a number above 0.")
        if self.ray is not None:
            require_ray()


class Pool(Protocol):
    """Where tasks run."""

    def versions(self) -> dict[str, str]:
        """Of the libraries that the jobs will use."""

    def run(self, tasks: Sequence[JobTask], finished: Callable[[JobResult], None]) -> None:
        """Report each result as it comes. If this is interrupted, the running jobs are stopped first."""


def run_batch(manifest: Path, jobs: Sequence[Job], output: Path, options: BatchOptions, progress: Progress) -> Summary:
    output = Path(os.path.abspath(output))  # noqa: PTH100
    jobs = [replace(job, timeout=job.timeout or options.timeout, token=job.token or options.token) for job in jobs]
    with claimed(output), _pool(options, [output, jobs[0].base], progress) as pool:
        jobs = in_their_folders(jobs, output)
        results = {job.name: job.result("pending", "Not finished. Run the batch again.") for job in jobs}
        versions = pool.versions()
        tasks = []
        for number, job in enumerate(jobs):
            progress("Looking for changes", number, len(jobs))
            folder = JobFolder(output / job.name)
            record = folder.record()
            found = survey(job, output, versions, record.inputs if record else {})
            if result := folder.finished_result(found.fingerprint):
                results[job.name] = result
            else:
                tasks.append(JobTask(job, output, found))

        def publish() -> Summary:
            summary = Summary.of(jobs[0].shareable(manifest.name), tuple(results.values()), versions)
            write_summary(summary, output)
            return summary

        def finished(result: JobResult) -> None:
            results[result.name] = result
            done = len(tasks) - publish().counts.get("pending", 0)
            progress(f"[{done}/{len(tasks)}] {result.name}: {result.verdict}", done, len(tasks))

        publish()
        if tasks:
            progress(f"Running {len(tasks)} of {len(jobs)} jobs", 0, len(tasks))
            pool.run(tasks, finished)
        return publish()


@contextmanager
def _pool(options: BatchOptions, shared: Sequence[Path], progress: Progress) -> Iterator[Pool]:
    if options.ray is None:
        yield LocalPool(options.jobs)
        return
    progress("Starting Ray" if options.ray == "local" else "Connecting to Ray")
    with ray_session(options.ray, options.jobs):
        from onnxproof.batch.ray_pool import RayPool

        yield RayPool(options.jobs, shared)


class LocalPool:
    """Runs as many tasks at once as fit on this machine."""

    def __init__(self, jobs: int | None) -> None:
        self._jobs = jobs

    def versions(self) -> dict[str, str]:
        return library_versions()

    def run(self, tasks: Sequence[JobTask], finished: Callable[[JobResult], None]) -> None:
        cores, memory, stop = available_cores(), available_memory(), threading.Event()
        slots = self._jobs or cores
        # The largest go first, so that none is left to run alone at the end.
        waiting = sorted(tasks, key=lambda task: -task.survey.memory)
        running: dict[Future[JobResult], int] = {}
        with ThreadPoolExecutor(slots) as supervisors:
            try:
                while waiting or running:
                    needs = [task.survey.memory for task in waiting]
                    starting = [waiting[index] for index in fitting(needs, list(running.values()), slots, memory)]
                    threads = max(1, cores // (len(running) + len(starting)))
                    for task in starting:
                        waiting.remove(task)
                        running[supervisors.submit(run_task, task, threads, stop)] = task.survey.memory
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        del running[future]
                        finished(future.result())
            finally:
                stop.set()


def fitting(waiting: Sequence[int], running: Sequence[int], slots: int, memory: int) -> list[int]:
    """Which of the waiting memory needs can start now. One that exceeds the whole memory is tried alone."""
    chosen, needs = [], list(running)
    for index, need in enumerate(waiting):
        if len(needs) < slots and (not needs or sum(needs) + need <= memory):
            chosen.append(index)
            needs.append(need)
    return chosen
