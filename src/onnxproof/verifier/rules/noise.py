"""The rule for float32, fp16 and bf16: as close to the original as its own rounding at that precision allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxproof.comparison.distance import Distance, Pair, distance, unequal_share, unexplained
from onnxproof.core.case import Array, Case
from onnxproof.core.options import FLOAT32_BITS, MANTISSA_BITS, Precision
from onnxproof.verifier.reference import LARGEST_USEFUL_NOISE, NOISE_MULTIPLE, Expectations
from onnxproof.verifier.rules.rule import Doubt, Judgement, Observation, Rule

_CONFIRMATIONS = 2
_BEYOND_DOUBT = 4


@dataclass(frozen=True)
class NoiseRule(Rule):
    """An output may be `multiple` times as far from the original as keeping `mantissa_bits` moves the original.

    Noise above `largest_noise` could hide a fault, so agreement within it is no evidence.
    """

    precision: Precision = "fp32"
    mantissa_bits: int = FLOAT32_BITS
    multiple: float = NOISE_MULTIPLE
    largest_noise: float = LARGEST_USEFUL_NOISE
    name: Literal["calibrated"] = "calibrated"

    def __post_init__(self) -> None:
        if not (0 < self.multiple < float("inf") and 0 < self.mantissa_bits <= FLOAT32_BITS):
            raise ValueError("the rule's numbers are out of range")

    @classmethod
    def of(cls, precision: Precision) -> "NoiseRule":
        if precision == "fp32":
            return cls()
        # Sound graphs reach 3.5 times the noise in true half arithmetic, and a matrix that is 10% off over 100.
        return cls(precision, MANTISSA_BITS[precision], multiple=8, largest_noise=3e-2)

    @property
    def module_error(self) -> float:
        return self.multiple * 2.0**-self.mantissa_bits if self.mantissa_bits < FLOAT32_BITS else 0.0

    def judge_floats(
        self, seen: Observation, measured: Distance, expected: Expectations, confirmed: Sequence[float]
    ) -> Judgement:
        error, bits = measured.error, self.mantissa_bits
        # Once the verdict is certain, measuring the noise of each grossly wrong case again only costs time.
        beyond_doubt = len(confirmed) >= _CONFIRMATIONS and error > _BEYOND_DOUBT * max(confirmed[:_CONFIRMATIONS])
        bound = expected.bound_on_floor(seen.output, bits)
        amply_within = bound and 2 * error <= self.multiple * bound  # or a safe pass would look narrow
        for noise in [bound] if amply_within else expected.noise_estimates(seen.case, seen.output, bits):
            if error <= self.multiple * noise or (beyond_doubt and noise <= self.largest_noise):
                break
        limit = self.multiple * noise
        if not noise <= self.largest_noise and not error > limit:
            cause = f"rounding alone moves the original's {seen.output.name}"
            return Judgement(doubt=Doubt(cause, f" by {noise:.1e}, which can hide a fault"))
        step = next((index for index, each in enumerate(measured.by_step) if not each <= limit), None)
        numbers = {"error": error, "limit": limit, "noise": noise}
        measurement = seen.bounded(expected, self.name, measured, step, limit * measured.scale, **numbers)
        if step is None:
            return Judgement(measurement, blank=not measured.scale)
        message = f"differs by {error:.2e} of its size, where rounding explains {limit:.2e},"
        return Judgement(measurement, seen.fault("tolerance", message, step))

    def judge_labels(self, seen: Observation, expected: Expectations) -> Judgement:
        """Every element must be equal, unless a tie among the original's scores explains it."""
        counts, bits = [], self.mantissa_bits
        result, outputs = expected.result(seen.case), expected.signature.outputs
        for step, pair in enumerate(seen.pairs):
            shapes = [each.shape for output in outputs for each in result.output(output.name)[step : step + 1]]
            alone = sum(shape[: pair.desired.ndim] == pair.desired.shape for shape in shapes) <= 2
            differing = unexplained(pair.actual, pair.desired, self._scores(seen.case, step, expected), alone=alone)
            counts.append(int((differing if pair.mask is None else differing[pair.mask]).sum()))
        measurement = seen.measurement("exact", agrees=not any(counts), error=sum(counts), limit=0)
        if not any(counts):
            return Judgement(measurement)
        noise = max(expected.noise_estimates(seen.case, seen.output, bits))
        # The square of the noise is at least the share of the values that rounding changes.
        if noise > expected.noise_floor(seen.output, bits) and unequal_share(seen.pairs) <= self.multiple * noise**2:
            return Judgement(doubt=Doubt(f"rounding alone changes the original's {seen.output.name}"))
        first = next(index for index, count in enumerate(counts) if count)
        return Judgement(measurement, seen.fault("output_mismatch", f"has {sum(counts)} unequal values", first))

    def _scores(self, case: Case, step: int, expected: Expectations) -> list[tuple[Array, float]]:
        """The original's float outputs of that step, each with the margin within which two values are tied."""
        scores = []
        for output in expected.signature.outputs:
            for values in expected.result(case).output(output.name)[step : step + 1]:
                if values.dtype.kind == "f":
                    limit = self.multiple * expected.noise_floor(output, self.mantissa_bits)
                    scores.append((values, 2 * limit * distance([Pair(values, values)]).scale))
        return scores
