"""The original's side of a verification: its results, and how much rounding alone moves them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from math import inf
from operator import methodcaller
from pathlib import Path
from statistics import median

import numpy as np

from onnxproof.comparison.distance import distance, unequal_share
from onnxproof.comparison.ties import Ties, find_ties
from onnxproof.core.case import Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import FLOAT32_BITS
from onnxproof.core.signature import Output, Signature
from onnxproof.processes.hosts import Host
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import ChildDiedError, LimitError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.sources import original
from onnxproof.sources.original import Arithmetic
from onnxproof.verifier.pairing import pair_up

FLOAT32_EPSILON = 2.0**-FLOAT32_BITS
# Correct exports of published models reach about 5 times the noise, and the subtlest faults start near 15.
NOISE_MULTIPLE = 16
LARGEST_USEFUL_NOISE = 1e-2
CALIBRATION_CASES = 3
_MAJORITY = CALIBRATION_CASES // 2 + 1
_DRAWS = 3
_CALM = 1e-4  # more noise than this comes from rows that rounding exchanges
_FLOAT64 = Arithmetic("float64")


class RejectedError(Exception):
    """The original does not accept this case, so it does not count."""


class Expectations(ABC):
    """What graphs are held against: a running original, or what was saved of one."""

    signature: Signature
    has_ties_in_order = False

    @abstractmethod
    def result(self, case: Case) -> Spooled:
        """Raises RejectedError if the original does not accept the case."""

    @abstractmethod
    def noise_floor(self, output: Output, bits: int) -> float:
        """The noise that any case is allowed, in arithmetic that keeps `bits` of each mantissa."""

    @abstractmethod
    def noise_estimates(self, case: Case, output: Output, bits: int) -> Iterator[float]:
        """Ever more careful estimates of a case's noise: at least one, and each no smaller than the one before."""

    @abstractmethod
    def needs(self, case: Case, name: str) -> bool:
        """Whether the original's result is known to change without that input."""

    def bound_on_floor(self, output: Output, bits: int) -> float:
        """A cheap lower bound on `noise_floor`; 0 if none is known."""
        return 0.0

    def ties(self, case: Case) -> Ties | None:
        """What ties among the original's scores leave free in its result, if anything."""
        return None

    def put_ties_in_order(self, case: Case) -> bool:
        """If it changes the result of `case`, expect from now on that equal scores keep their order. Says if it did."""
        return False

    def rounding_changes_shape(self, case: Case, output: Output, bits: int) -> bool:
        """As it may where scores decide how many rows are kept."""
        return self.noise_floor(output, bits) < inf and inf in self.noise_estimates(case, output, bits)

    def carried_state(self, case: Case) -> list[str]:
        """The tensors in which the original remembers a call, if they change the result of the next."""
        return []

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
            elif pairs and pairs[0].desired.dtype.kind in "biu":
                measured = distance(pairs)
                found[output.name] = max(measured.error if measured.scale else 0.0, unequal_share(pairs) ** 0.5)
            elif pairs and (measured := distance(pairs)).scale:
                found[output.name] = measured.error
        return found


class Reference(Expectations):
    """A running original. Work is submitted early and collected late, so it runs beside the tracer and the runtime."""

    def __init__(self, host: Host[original.Original], signature: Signature, spool: Path) -> None:
        self.host, self.signature, self.spool = host, signature, spool
        self._results: dict[str, Future[Spooled]] = {}
        self._float64_runs: dict[str, Future[Spooled]] = {}
        self._noise: dict[tuple[str, Arithmetic], dict[str, float]] = {}
        self.stand_ins: dict[str, Case] = {}  # by the name of a case, another that shows its noise
        self._ties: dict[str, Ties | None] = {}
        self._was_seen_sorting = self.has_ties_in_order = False
        self._calibration: Sequence[Case] = ()
        self._calibrates_lazily = False
        if signature.decoding:
            host.submit(methodcaller("match_cache_mode", signature.decoding.cached))

    def start(self, cases: Sequence[Case]) -> None:
        for case in cases:
            if case.name not in self._results:
                self._results[case.name] = self._submit(case, Arithmetic())

    def calibrate_on(self, cases: Sequence[Case], lazily: bool) -> None:
        self._calibration, self._calibrates_lazily = cases, lazily and len(cases) == CALIBRATION_CASES
        self.start(cases)
        for case in cases[:_MAJORITY] if lazily else cases:
            self._float64_runs[case.name] = self._submit(case, _FLOAT64)

    def result(self, case: Case) -> Spooled:
        self.start([case])
        with _original_running():
            return self._results[case.name].result()

    def noise_floor(self, output: Output, bits: int) -> float:
        """The median noise of a fixed set of cases, since one case's own can be small by chance."""
        measured = (self._measure(case, _ways_to_round(bits)[0]) for case in self._calibration)
        noises = [each[output.name] for each in measured if output.name in each]
        return max(median(noises) if noises else 0.0, 2.0 ** -(bits + 1), FLOAT32_EPSILON)

    def bound_on_floor(self, output: Output, bits: int) -> float:
        """A median lies between the ends of any majority, so the costliest calibration run is often not needed."""
        if not self._calibrates_lazily or bits != FLOAT32_BITS:
            return 0.0
        noises = [self._measure(case, _FLOAT64).get(output.name, inf) for case in self._calibration[:_MAJORITY]]
        return max(min(noises), FLOAT32_EPSILON) if all(noise <= LARGEST_USEFUL_NOISE for noise in noises) else 0.0

    def noise_estimates(self, case: Case, output: Output, bits: int) -> Iterator[float]:
        """Each costs a run, so the caller stops at one that suffices."""
        noise = self.noise_floor(output, bits)
        yield noise
        for arithmetic in _ways_to_round(bits):
            noise = max(noise, self._measure(self.stand_ins.get(case.name, case), arithmetic).get(output.name, 0.0))
            yield noise

    def needs(self, case: Case, name: str) -> bool:
        inputs = {key: array for key, array in case.inputs.items() if key != name}
        without = replace(case, name=f"{case.name} without {name}", inputs=inputs)
        if not self.accepts(without):
            return True
        changes = self.differences(case, self.result(without))
        floors = {each.name: self.noise_floor(each, FLOAT32_BITS) for each in self.signature.outputs}
        return any(change > NOISE_MULTIPLE * floors[output] for output, change in changes.items())

    def carried_state(self, case: Case) -> list[str]:
        with suppress(RejectedError), _original_running():
            effort = self._effort(case, _FLOAT64)
            return list(self.host.call(methodcaller("carried_state", case), effort=effort))
        return []

    def ties(self, case: Case) -> Ties | None:
        if case.name not in self._ties and not self.signature.decoding:
            self._ties[case.name] = None
            with suppress(RejectedError), _original_running():
                other = self._submit(case, Arithmetic("other_ties")).result()
                if other.steps:
                    self._was_seen_sorting = True
                    floors = (self.noise_floor(output, FLOAT32_BITS) for output in self.signature.outputs)
                    margin = NOISE_MULTIPLE * max((each for each in floors if each < _CALM), default=FLOAT32_EPSILON)
                    usual, rotated = (numeric_outputs(self.signature, each) for each in (self.result(case), other))
                    self._ties[case.name] = find_ties(usual, rotated, margin)
                other.discard()
        return self._ties.get(case.name)

    def put_ties_in_order(self, case: Case) -> bool:
        if self.has_ties_in_order or not self._sorts(case):
            return False
        with suppress(RejectedError), _original_running():
            ordered = self._submit(case, Arithmetic(ties_in_order=True)).result()
            usual, other = (numeric_outputs(self.signature, each) for each in (self.result(case), ordered))
            self.has_ties_in_order = not all(np.array_equal(usual[name], other[name], equal_nan=True) for name in usual)
            ordered.discard()
        if self.has_ties_in_order:
            for known in (self._results, self._float64_runs, self._noise, self._ties):
                known.clear()
        return self.has_ties_in_order

    def rounding_changes_shape(self, case: Case, output: Output, bits: int) -> bool:
        return self._sorts(case) and super().rounding_changes_shape(case, output, bits)

    def _sorts(self, case: Case) -> bool:
        if not self._was_seen_sorting:
            self.ties(case)
        return self._was_seen_sorting

    def _as_expected(self, arithmetic: Arithmetic) -> Arithmetic:
        return replace(arithmetic, ties_in_order=True) if self.has_ties_in_order else arithmetic

    def _submit(self, case: Case, arithmetic: Arithmetic) -> Future[Spooled]:
        arithmetic = self._as_expected(arithmetic)
        return self.host.submit(original.run, case, arithmetic, self.spool, effort=self._effort(case, arithmetic))

    def _effort(self, case: Case, arithmetic: Arithmetic) -> Effort:
        """An original may have to build another form of itself for its first run in another arithmetic."""
        return Effort(self.signature.work_of(case), slow=arithmetic.kind != "plain")

    def _measure(self, case: Case, arithmetic: Arithmetic) -> dict[str, float]:
        """How far that arithmetic moves each output. Without a measurement, the limit only stays lower."""
        key = case.name, arithmetic
        if key not in self._noise:
            started = self._float64_runs.pop(case.name, None) if arithmetic == _FLOAT64 else None
            try:
                with _original_running():
                    effort, way = self._effort(case, arithmetic), self._as_expected(arithmetic)
                    run = partial(self.host.call, original.run, case, way, self.spool, effort=effort)
                    other = started.result() if started else run()
                    is_rounded = arithmetic.kind == "rounded"
                    gain = self.host.call(methodcaller("rounding_gain", arithmetic.bits)) if is_rounded else 1.0
                self._noise[key] = {name: gain * each for name, each in self.differences(case, other).items()}
                other.discard()
            except RejectedError:
                self._noise[key] = {}
        return self._noise[key]


def numeric_outputs(signature: Signature, result: Spooled) -> Arrays:
    """Those of a result's first step."""
    arrays = {output.name: array for output in signature.outputs for array in result.output(output.name)[:1]}
    return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}


def _ways_to_round(bits: int) -> list[Arithmetic]:
    if bits == FLOAT32_BITS:
        return [_FLOAT64, *(Arithmetic("perturbed", draw) for draw in range(1, 1 + _DRAWS))]
    return [Arithmetic("rounded", draw, bits) for draw in range(_DRAWS)]


@contextmanager
def _original_running() -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise type(error)(f"the original was stopped, since {error}", error.details) from None
    except ChildDiedError as error:
        raise OnnxproofError(
            f"The original model crashed: {error}. Check that it runs by itself; --verbose shows its last words."
        ) from error
    except WorkError as error:
        raise RejectedError(error.summary) from error
