"""The graphs on one runtime, in a child process that is replaced if a case kills it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import methodcaller
from pathlib import Path
from typing import Self

from onnxproof.core.case import Case
from onnxproof.core.graph_walk import all_nodes
from onnxproof.core.report import BrowserRun
from onnxproof.graphs.browser_stepper import BrowserStepper
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.generation_loop import GenerationLoop, why_not_in_genai
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Runner, Stepper, open_program, run_case, time_runs
from onnxproof.processes.hosts import Child
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import LimitError, StoppedError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.providers import CPU
from onnxproof.runtimes.registry import DEFAULT_RUNTIME, Runtime

_FEW_NODES = 1000
_AHEAD = 12  # cases submitted beyond the one that is being measured


class RefusedError(Exception):
    """The runtime does not load the graph."""

    def __init__(self, cause: WorkError) -> None:
        super().__init__(cause.summary)
        self.cause = cause


class CandidateRuns:
    """The child starts when it is first needed, and `stop` frees its memory until it is needed again.

    `browser` says where the graphs ran, once they have been loaded in one.
    """

    def __init__(self, runtime: Runtime, candidate: Candidate, spool: Path) -> None:
        self.runtime, self._candidate, self.spool = runtime, candidate, spool
        self._started: Child[Runner] | None = None
        self._opening: tuple[Program, Future[BrowserRun | None]] | None = None
        self.browser: BrowserRun | None = None
        self.remarks: dict[str, list[str]] = {}  # of an accelerator, for each program

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def run(self, program: Program, cases: Iterable[Case]) -> Iterator[tuple[Case, Spooled | WorkError]]:
        """Each case with its outputs, or what stopped it. Raises RefusedError if the runtime refuses the graph."""
        upcoming = iter(cases)
        pending: deque[tuple[Case, Future[Spooled]]] = deque()
        while True:
            for case in islice(upcoming, 1 + _AHEAD - len(pending)):
                self._ensure_open(program)
                work = self.runtime.slowness * self._candidate.signature.work_of(case)
                effort = Effort(work, slow=self.runtime.compiles)
                pending.append((case, self._child.submit(run_case, case, self.spool, effort=effort)))
            if not pending:
                return
            case, running = pending.popleft()
            try:
                yield case, running.result()
            except StoppedError as error:
                self.stop()
                upcoming = chain([each for each, _ in pending], upcoming)
                pending.clear()
                yield case, error
            except WorkError as error:
                yield case, error

    def why_left_out(self, program: Program, case: Case) -> str | None:
        """Why a case cannot be put to the program on this runtime, if it cannot."""
        if self.runtime.generates:
            return why_not_in_genai(program, case)
        return None if program.takes(case) else f"{program.name} cannot take left padding"

    def milliseconds(self, case: Case) -> list[float]:
        """How long the first program takes for a case, in each of a few runs."""
        effort = Effort(self.runtime.slowness * self._candidate.signature.work_of(case), slow=True)
        return self._child.call(time_runs, self._candidate.programs[0], replace(case, fresh=True), effort=effort)

    def run_one(self, program: Program, case: Case) -> Spooled | WorkError:
        return next(self.run(program, [case]))[1]

    def preload(self, program: Program) -> None:
        """Start loading a program's graphs, without waiting."""
        if self._opening is None or self._opening[0] != program:
            # A runtime may run an endless loop while it folds constants, so a small graph gets no long wait.
            nodes = sum(1 for graph in self._candidate.bundle.graphs for _ in all_nodes(graph.model.graph))
            effort = Effort(slow=nodes > _FEW_NODES or self.runtime != DEFAULT_RUNTIME)
            self._opening = program, self._child.submit(open_program, program, effort=effort)

    def stop(self) -> None:
        if self._started:
            self._started.close()
        self._started, self._opening = None, None

    def refusal_by_default(self, program: Program, own: WorkError) -> WorkError | None:
        """Why ONNX Runtime's CPU provider refuses the graphs that this runtime refused with `own`, if it does."""
        if self.runtime == DEFAULT_RUNTIME:
            return own
        with CandidateRuns(DEFAULT_RUNTIME, self._candidate, self.spool) as default:
            try:
                default._ensure_open(program)
            except RefusedError as error:
                return error.cause
        return None

    def _ensure_open(self, program: Program) -> None:
        self.preload(program)
        assert self._opening
        try:
            self.browser = self._opening[1].result()
            if self.runtime.provider not in (None, CPU) and program.name not in self.remarks:
                self.remarks[program.name] = self._child.call(methodcaller("remarks"))
        except LimitError:
            raise
        except WorkError as error:
            self.stop()
            raise RefusedError(error) from error

    @property
    def _child(self) -> Child[Runner]:
        if self._started is None:
            self._started = Child(self._runner(), effort=Effort(weight_bytes=self._candidate.bundle.bytes))
        return self._started

    def _runner(self) -> Callable[[], Runner]:
        if self.runtime.web:
            return partial(BrowserStepper, self.runtime.web, self.runtime.name, self.spool)
        return GenerationLoop if self.runtime.generates else partial(Stepper, self.runtime.open)
