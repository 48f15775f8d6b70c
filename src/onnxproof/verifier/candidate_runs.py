"""The graphs on one runtime, in a child process that is replaced if a case kills it."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from pathlib import Path
from typing import Self

from onnxproof.core.case import Case
from onnxproof.core.signature import Decoding
from onnxproof.graphs.pipeline import Pipeline, open_route, run_case
from onnxproof.graphs.routes import Route
from onnxproof.processes.hosts import Child
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.registry import DEFAULT_RUNTIME, Runtime

_AHEAD = 12  # cases submitted beyond the one that is being measured


class RefusedError(Exception):
    """The runtime does not load the graph."""

    def __init__(self, cause: WorkError) -> None:
        super().__init__(cause.summary)
        self.cause = cause


class CandidateRuns:
    """The child starts when it is first needed, and `stop` frees its memory until it is needed again."""

    def __init__(self, runtime: Runtime, decoding: Decoding | None, spool: Path) -> None:
        self.runtime, self._decoding, self._spool = runtime, decoding, spool
        self._started: Child[Pipeline] | None = None
        self._opening: tuple[Route, Future[None]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def run(self, route: Route, cases: Iterable[Case]) -> Iterator[tuple[Case, Spooled | WorkError]]:
        """Each case with its outputs, or what stopped it. Raises RefusedError if the runtime refuses the graph."""
        upcoming = iter(cases)
        pending: deque[tuple[Case, Future[Spooled]]] = deque()
        while True:
            for case in islice(upcoming, 1 + _AHEAD - len(pending)):
                self._ensure_open(route)
                pending.append((case, self._child.submit(run_case, case, self._spool)))
            if not pending:
                return
            case, running = pending.popleft()
            try:
                yield case, running.result()
            except (ChildDiedError, OutOfMemoryError) as error:
                self.stop()
                upcoming = chain([each for each, _ in pending], upcoming)
                pending.clear()
                yield case, error
            except WorkError as error:
                yield case, error

    def run_one(self, route: Route, case: Case) -> Spooled | WorkError:
        return next(self.run(route, [case]))[1]

    def preload(self, route: Route) -> None:
        """Start loading a route's graphs, without waiting."""
        if self._opening is None or self._opening[0] != route:
            self._opening = route, self._child.submit(open_route, route)

    def stop(self) -> None:
        if self._started:
            self._started.close()
        self._started, self._opening = None, None

    def loads_by_default(self, route: Route) -> bool:
        """Whether ONNX Runtime's CPU provider takes the graphs that this runtime refused."""
        if self.runtime == DEFAULT_RUNTIME:
            return False
        with CandidateRuns(DEFAULT_RUNTIME, self._decoding, self._spool) as default:
            try:
                default._ensure_open(route)
            except RefusedError:
                return False
        return True

    def _ensure_open(self, route: Route) -> None:
        self.preload(route)
        assert self._opening
        try:
            self._opening[1].result()
        except OutOfMemoryError:
            raise
        except WorkError as error:
            self.stop()
            raise RefusedError(error) from error

    @property
    def _child(self) -> Child[Pipeline]:
        self._started = self._started or Child(Pipeline, self._decoding, self.runtime.open)
        return self._started
