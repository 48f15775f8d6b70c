"""Runs tasks on a Ray cluster."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from onnxproof.batch.job import library_versions
from onnxproof.batch.job_process import GRACE_SECONDS
from onnxproof.batch.task import JobTask, run_task
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.report import JobResult

_RETRIES = 2  # of a task whose worker or node was lost; a job's own failure is a result, and is not repeated
_POLL_SECONDS = 5
_PATIENCE_SECONDS = 300  # for an autoscaler to add a node


class RayPool:
    def __init__(self, jobs: int | None, shared: Sequence[Path]) -> None:
        """`shared` are folders that the workers must see at the same paths."""
        self._jobs, self._shared = jobs, shared

    def versions(self) -> dict[str, str]:
        try:
            reference = ray.remote(_look_around).remote(self._shared)
            if _wait({reference: 0})[1]:
                ray.cancel(reference)
                raise OnnxproofError("No Ray node has a CPU for tasks. Add a worker node, or drop --ray.")
            versions, unseen = ray.get(reference)
        except RayError as error:
            advice = "Install the same release on every node."
            raise OnnxproofError(f"The Ray workers cannot run onnxproof: {_gist(error)}. {advice}") from error
        if unseen:
            advice = "Put the manifest and OUTPUT on storage that every node mounts at the same path."
            raise OnnxproofError(f"The Ray workers cannot see {unseen[0]}. {advice}")
        return dict(versions)

    def run(self, tasks: Sequence[JobTask], finished: Callable[[JobResult], None]) -> None:
        waiting = deque(sorted(tasks, key=lambda task: -task.survey.memory))
        running: dict[Any, JobTask] = {}
        requests: dict[Any, int] = {}
        remote = ray.remote(run_task)
        try:
            while waiting or running:
                while waiting and len(running) < (self._jobs or len(tasks)):
                    task = waiting.popleft()
                    # A job that is larger than every node is tried on the largest.
                    memory = min(task.survey.memory, max(_node_memories(), default=task.survey.memory))
                    needs = {"num_cpus": 1, "memory": memory, "max_retries": _RETRIES}
                    reference = remote.options(name=task.job.name, **needs).remote(task)
                    running[reference], requests[reference] = task, memory
                done, unplaced = _wait({reference: requests[reference] for reference in running})
                for reference in done:
                    finished(_result(reference, running.pop(reference)))
                for reference in unplaced:
                    ray.cancel(reference)
                    need = f"one CPU and {requests[reference] / 1e9:.1f} GB"
                    reason = f"No Ray node has {need}. Add one, and run the batch again."
                    finished(running.pop(reference).unjudged(reason))
        except (RayError, ConnectionError) as error:
            advice = "Run the batch again; finished jobs are kept."
            raise OnnxproofError(f"The Ray cluster was lost: {_gist(error)}. {advice}") from error
        finally:
            _cancel(running)


def _node_memories() -> list[int]:
    """The memory of each live node that can run a task."""
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [int(resources.get("memory", 0)) for resources in nodes if resources.get("CPU", 0) >= 1]


def _wait(requests: Mapping[Any, int]) -> tuple[list[Any], list[Any]]:
    """Wait for finished tasks, or for those whose memory request no node has met for a long time. Returns both."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (done := ray.wait(list(requests), timeout=_POLL_SECONDS)[0]):
        most = max(_node_memories(), default=-1)
        unplaced = [reference for reference, memory in requests.items() if memory > most]
        if not unplaced:
            deadline = time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() >= deadline:
            return [], unplaced
    return done, []


def _look_around(folders: Sequence[Path]) -> tuple[dict[str, str], list[Path]]:
    return library_versions(), [folder for folder in folders if not folder.is_dir()]


def _result(reference: Any, task: JobTask) -> JobResult:
    try:
        result: JobResult = ray.get(reference)
    except RayError as error:
        task.tidy()
        return task.unjudged(f"Ray could not finish the job: {_gist(error)}. Check the nodes, and run the batch again.")
    return result


def _cancel(running: dict[Any, JobTask]) -> None:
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
