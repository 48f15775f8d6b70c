"""Runs tasks on a Ray cluster."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from onnxproof.batch.job_process import GRACE_SECONDS
from onnxproof.batch.survey import library_versions
from onnxproof.batch.task import Task, run_task
from onnxproof.core.batch_summary import JobResult
from onnxproof.core.errors import OnnxproofError, first_line

_RETRIES = 2  # of a task whose worker or node was lost; a job's own failure is a result, and is not repeated


class RayPool:
    def __init__(self, jobs: int | None, shared: Sequence[Path]) -> None:
        """`shared` are folders that the workers must see at the same paths."""
        self._jobs, self._shared = jobs, shared

    def versions(self) -> dict[str, str]:
        try:
            versions, unseen = ray.get(ray.remote(_look_around).remote(self._shared))
        except RayError as error:
            raise OnnxproofError(
                f"The Ray workers cannot run onnxproof: {_gist(error)}. Install the same release on every node."
            ) from error
        if unseen:
            raise OnnxproofError(
                f"The Ray workers cannot see {unseen[0]}. Put the manifest and OUTPUT on storage that every node "
                "mounts at the same path."
            )
        return dict(versions)

    def run(self, tasks: Sequence[Task], finished: Callable[[JobResult], None]) -> None:
        waiting = deque(sorted(tasks, key=lambda task: -task.survey.memory))
        running: dict[Any, Task] = {}
        # A request that no node can meet would wait for ever.
        workers = (node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
        most = max((int(resources.get("memory", 0)) for resources in workers), default=0)
        remote = ray.remote(run_task)
        try:
            while waiting or running:
                while waiting and len(running) < (self._jobs or len(tasks)):
                    task = waiting.popleft()
                    needs = {"num_cpus": 1, "memory": min(task.survey.memory, most), "max_retries": _RETRIES}
                    running[remote.options(name=task.job.name, **needs).remote(task)] = task
                for reference in ray.wait(list(running))[0]:
                    finished(_result(reference, running.pop(reference)))
        except (RayError, ConnectionError) as error:
            raise OnnxproofError(
                f"The Ray cluster was lost: {_gist(error)}. Run the batch again; finished jobs are kept."
            ) from error
        finally:
            _cancel(running)


def _look_around(folders: Sequence[Path]) -> tuple[dict[str, str], list[Path]]:
    return library_versions(), [folder for folder in folders if not folder.is_dir()]


def _result(reference: Any, task: Task) -> JobResult:
    try:
        result: JobResult = ray.get(reference)
    except RayError as error:
        task.tidy()
        return task.unjudged(f"Ray could not finish the job: {_gist(error)}. Check the nodes, and run the batch again.")
    return result


def _cancel(running: dict[Any, Task]) -> None:
    if not running:
        return
    with suppress(RayError, ConnectionError):
        for reference in running:
            ray.cancel(reference)
        ray.wait(list(running), num_returns=len(running), timeout=2 * GRACE_SECONDS)
    for task in running.values():
        task.tidy()


def _gist(error: Exception) -> str:
    return first_line(error.cause if isinstance(error, RayTaskError) else error, 160).rstrip(".")
