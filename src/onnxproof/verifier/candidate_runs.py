"""The graphs' side of a verification, in a child process that is replaced if a case kills it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from onnxproof.core.case import Case
from onnxproof.core.errors import GraphError
from onnxproof.core.processes.hosts import Child
from onnxproof.core.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.core.signature import Decoding
from onnxproof.core.spool import Spooled
from onnxproof.runtimes.candidate import Route
from onnxproof.runtimes.pipeline import Pipeline, open_route, run_case

_AHEAD = 3  # cases submitted beyond the one that is being measured


class CandidateRuns:
    def __init__(self, decoding: Decoding | None, spool: Path) -> None:
        self._decoding, self._spool = decoding, spool
        self._child = Child(Pipeline, decoding)
        self._opening: tuple[Route, Future[None]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.close()

    def run(self, route: Route, cases: Sequence[Case]) -> Iterator[Spooled | WorkError]:
        """Each case's outputs, or what stopped it. Raises GraphError if the runtime refuses the graph."""
        pending: list[Future[Spooled]] = []
        for index in range(len(cases)):
            self._ensure_open(route)
            upcoming = cases[index + len(pending) : index + 1 + _AHEAD]
            pending += [self._child.submit(run_case, case, self._spool) for case in upcoming]
            try:
                yield pending.pop(0).result()
            except (ChildDiedError, OutOfMemoryError) as error:
                self._replace_child()
                pending = []
                yield error
            except WorkError as error:
                yield error

    def preload(self, route: Route) -> None:
        """Start loading a route's graphs, without waiting."""
        if self._opening is None or self._opening[0] != route:
            self._opening = route, self._child.submit(open_route, route)

    def _ensure_open(self, route: Route) -> None:
        self.preload(route)
        assert self._opening
        try:
            self._opening[1].result()
        except OutOfMemoryError:
            raise
        except WorkError as error:
            self._replace_child()
            raise GraphError(f"The runtime cannot load {route.name}: {error}") from error

    def _replace_child(self) -> None:
        self._child.close()
        self._child, self._opening = Child(Pipeline, self._decoding), None
