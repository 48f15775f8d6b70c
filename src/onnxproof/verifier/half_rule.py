"""The rule for fp16 and bf16 graphs: as close to the original as its own rounding at that precision allows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.precision import MANTISSA_BITS, Precision
from onnxproof.core.signature import Output
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.sources.original import Original
from onnxproof.verifier.reference import FLOAT32_EPSILON, Expectations, Reference
from onnxproof.verifier.widening import WideningJudge

_DRAWS = 3
_ACCUMULATION = 2


class HalfJudge(WideningJudge):
    # Sound graphs reach 3.5 times the noise in true half arithmetic, and a matrix that is 10% off over 100.
    multiple = 8
    largest_noise = 3e-2

    def __init__(
        self, reference: Reference, calibration: Sequence[Case], precision: Precision, tolerances: Tolerances
    ) -> None:
        super().__init__(HalfNoise(reference, calibration, MANTISSA_BITS[precision]), tolerances)


class HalfNoise(Expectations):
    """The float32 original's results, with the noise that it has when it keeps only `bits` of each mantissa."""

    def __init__(self, reference: Reference, calibration: Sequence[Case], bits: int) -> None:
        self.signature = reference.signature
        self._reference, self._calibration, self._bits = reference, calibration, bits
        self._epsilon = 2.0**-bits
        self._noise: dict[tuple[str, int], dict[str, float]] = {}

    def result(self, case: Case) -> Spooled:
        return self._reference.result(case)

    def needs(self, case: Case, name: str) -> bool:
        return self._reference.needs(case, name)

    def noise_floor(self, output: Output) -> float:
        noises = [self._measure(case, 0).get(output.name) for case in self._calibration if self.accepts(case)]
        return max(median([each for each in noises if each is not None] or [0.0]), self._epsilon / 2)

    def noise_estimates(self, case: Case, output: Output) -> Iterator[float]:
        noise = self.noise_floor(output)
        yield noise
        for draw in range(_DRAWS):
            noise = max(noise, self._measure(case, draw).get(output.name, 0.0))
            yield noise

    def _measure(self, case: Case, draw: int) -> dict[str, float]:
        key, reference = (case.name, draw), self._reference
        if key not in self._noise:
            try:
                other, factor = reference.host.call(_run_coarsely, case, self._bits, draw, reference.spool)
            except (ChildDiedError, OutOfMemoryError):
                raise
            except WorkError:  # without a measurement, the limit only stays lower
                self._noise[key] = {}
            else:
                self._noise[key] = {name: factor * each for name, each in self.differences(case, other).items()}
                other.discard()
        return self._noise[key]


def _run_coarsely(original: Original, case: Case, bits: int, draw: int, spool: Path) -> tuple[Spooled, float]:
    """A run, and the factor on its noise. Only PyTorch models can round; others have their last bit's effect scaled."""
    if run_rounded := getattr(original, "run_rounded", None):
        return Spooled.write(run_rounded(case, bits, draw), spool), 1.0
    # Changing a last bit moves every later float32 sum by more than that bit.
    return Spooled.write(original.run_perturbed(case, draw), spool), 2.0**-bits / FLOAT32_EPSILON / _ACCUMULATION
