"""Where tasks run."""

from collections.abc import Callable, Sequence
from typing import Protocol

from onnxproof.batch.task import Task
from onnxproof.core.batch_summary import JobResult


class Pool(Protocol):
    def versions(self) -> dict[str, str]:
        """Of the libraries that the jobs will use."""

    def run(self, tasks: Sequence[Task], finished: Callable[[JobResult], None]) -> None:
        """Report each result as it comes. If this is interrupted, the running jobs are stopped first."""
