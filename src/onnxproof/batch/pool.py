"""What a pool of workers does, and the pool on this machine, which runs as many tasks at once as fit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Protocol

from onnxproof.batch.survey import library_versions
from onnxproof.batch.task import JobTask, run_task
from onnxproof.core.batch_summary import JobResult
from onnxproof.processes.capacity import available_cores, available_memory


class Pool(Protocol):
    """Where tasks run."""

    def versions(self) -> dict[str, str]:
        """Of the libraries that the jobs will use."""

    def run(self, tasks: Sequence[JobTask], finished: Callable[[JobResult], None]) -> None:
        """Report each result as it comes. If this is interrupted, the running jobs are stopped first."""


class LocalPool:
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
