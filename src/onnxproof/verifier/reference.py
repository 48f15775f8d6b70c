"""The original's side of a verification: its results, and how much rounding alone moves them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from pathlib import Path
from statistics import median

import numpy as np

from onnxproof.comparison.distance import distance
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Output, Signature
from onnxproof.processes.hosts import Host
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.sources import original
from onnxproof.verifier.pairing import pair_up

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# Correct exports of published models reach about 5 times the noise, and the subtlest faults start near 15.
NOISE_MULTIPLE = 16
LARGEST_USEFUL_NOISE = 1e-2
CALIBRATION_CASES = 3
_MAJORITY = CALIBRATION_CASES // 2 + 1
_PERTURBED_DRAWS = 3


class RejectedError(Exception):
    """The original does not accept this case, so it does not count."""


class Expectations(ABC):
    """What graphs are held against: a running original, or what was saved of one."""

    signature: Signature

    @abstractmethod
    def result(self, case: Case) -> Spooled:
        """Raises RejectedError if the original does not accept the case."""

    @abstractmethod
    def noise_floor(self, output: Output) -> float:
        """The noise that any case is allowed."""

    @abstractmethod
    def noise_estimates(self, case: Case, output: Output) -> Iterator[float]:
        """At least one, and each no smaller than the one before."""

    @abstractmethod
    def needs(self, case: Case, name: str) -> bool:
        """Whether the original's result is known to change without that input."""

    def bound_on_floor(self, output: Output) -> float:
        """No more than the floor, and quicker to have. 0 if none is known."""
        return 0.0

    def accepts(self, case: Case) -> bool:
        try:
            self.result(case)
        except RejectedError:
            return False
        return True

    def differences(self, case: Case, other: Spooled) -> dict[str, float]:
        """How far another run of the original is from its plain run of `case`, for each output that can say."""
        found = {}
        for output in self.signature.outputs:
            pairs = pair_up(self.signature, case, output, other, self.result(case))
            if any(pair.actual.shape != pair.desired.shape for pair in pairs):
                found[output.name] = float("inf")
            elif pairs and not (measured := distance(pairs)).desired_has_nan and measured.scale:
                found[output.name] = measured.error
        return found


class Reference(Expectations):
    """Work is submitted early and collected late, so that the original runs beside the tracer and the runtime."""

    def __init__(self, host: Host[original.Original], signature: Signature, spool: Path) -> None:
        self.host, self.signature, self.spool = host, signature, spool
        self._results: dict[str, Future[Spooled]] = {}
        self._noise_runs: dict[tuple[str, int], Future[Spooled]] = {}
        self._noise: dict[tuple[str, int], dict[str, float]] = {}
        self._calibration: Sequence[Case] = ()
        self._calibrates_lazily = False
        host.submit(original.stand_for, signature)

    def start(self, cases: Sequence[Case]) -> None:
        for case in cases:
            if case.name not in self._results:
                self._results[case.name] = self.host.submit(original.run, case, self.spool)

    def calibrate_on(self, cases: Sequence[Case], lazily: bool) -> None:
        self._calibration, self._calibrates_lazily = cases, lazily and len(cases) > _MAJORITY
        self.start(cases)
        for case in cases[:_MAJORITY] if lazily else cases:
            self._noise_runs[case.name, 0] = self.host.submit(original.run_precisely, case, self.spool)

    def result(self, case: Case) -> Spooled:
        self.start([case])
        with _original_running():
            return self._results[case.name].result()

    def noise_floor(self, output: Output) -> float:
        """The median noise of a fixed set of cases, since one case's own can be small by chance."""
        noises = [noise for case in self._calibration if (noise := self._measure(case, 0).get(output.name)) is not None]
        return max(median(noises) if noises else 0.0, FLOAT32_EPSILON)

    def bound_on_floor(self, output: Output) -> float:
        """A median lies between the ends of any majority, so the costliest calibration run is often not needed."""
        if not self._calibrates_lazily:
            return 0.0
        noises = [self._measure(case, 0).get(output.name, inf) for case in self._calibration[:_MAJORITY]]
        return max(min(noises), FLOAT32_EPSILON) if all(noise <= LARGEST_USEFUL_NOISE for noise in noises) else 0.0

    def noise_estimates(self, case: Case, output: Output) -> Iterator[float]:
        """Ever more careful estimates, which only grow. Each costs a run, so the caller stops at one that suffices."""
        noise = self.noise_floor(output)
        yield noise
        for attempt in range(1 + _PERTURBED_DRAWS):
            noise = max(noise, self._measure(case, attempt).get(output.name, 0.0))
            yield noise

    def needs(self, case: Case, name: str) -> bool:
        inputs = {key: array for key, array in case.inputs.items() if key != name}
        without = replace(case, name=f"{case.name} without {name}", inputs=inputs)
        if not self.accepts(without):
            return True
        changes = self.differences(case, self.result(without))
        return any(
            changes.get(each.name, 0) > NOISE_MULTIPLE * self.noise_floor(each) for each in self.signature.outputs
        )

    def _noise_run(self, case: Case, attempt: int) -> Spooled:
        if started := self._noise_runs.pop((case.name, attempt), None):
            return started.result()
        if attempt == 0:
            return self.host.call(original.run_precisely, case, self.spool)
        return self.host.call(original.run_perturbed, case, attempt, self.spool)

    def _measure(self, case: Case, attempt: int) -> dict[str, float]:
        key = case.name, attempt
        if key not in self._noise:
            try:
                with _original_running():
                    other = self._noise_run(case, attempt)
                self._noise[key] = self.differences(case, other)
                other.discard()
            except RejectedError:
                self._noise[key] = {}
        return self._noise[key]


@contextmanager
def _original_running() -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except ChildDiedError as error:
        raise OnnxproofError(
            f"The original model crashed: {error}. Check that it runs by itself; --verbose shows its last words."
        ) from error
    except WorkError as error:
        raise RejectedError(error.summary) from error
