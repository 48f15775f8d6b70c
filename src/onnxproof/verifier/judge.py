"""Holds one output of one case to its limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite

import numpy as np

from onnxproof.comparison.agreement import unexplained
from onnxproof.comparison.distance import Distance, Pair, distance, worst_excess
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Array, Case
from onnxproof.core.report import Finding, Kind, Measurement
from onnxproof.core.signature import Output
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.pairing import pair_up
from onnxproof.verifier.reference import LARGEST_USEFUL_NOISE, NOISE_MULTIPLE, Expectations
from onnxproof.verifier.task_metrics import task_metrics

_CONFIRMATIONS = 2
_BEYOND_DOUBT = 4


@dataclass(frozen=True)
class Judgement:
    """Agreement, a fault, or (with `doubt`) no evidence either way. `blank` marks an output that is all zeros."""

    measurement: Measurement | None = None
    finding: Finding | None = None
    doubt: str | None = None
    blank: bool = False


@dataclass(frozen=True)
class Subject:
    case: Case
    output: Output
    route: str
    actual: Spooled

    def fault(self, kind: Kind, message: str, step: int | None = None) -> Finding:
        step = step if self.case.steps else None
        when = "" if step is None else ", first in the prompt" if step == 0 else f", first at step {step}"
        text = f"{self.output.name} {message} in the case {self.case.name}{when}."
        return Finding(
            kind=kind, message=text, case=self.case.name, output=self.output.name, route=self.route, step=step
        )


class Judge:
    multiple = NOISE_MULTIPLE
    largest_noise = LARGEST_USEFUL_NOISE

    def __init__(self, reference: Expectations, tolerances: Tolerances) -> None:
        self._reference, self._tolerances = reference, tolerances
        self._confirmed_limits: dict[str, list[float]] = {}

    def judge(self, case: Case, output: Output, route: str, actual: Spooled) -> Judgement:
        subject, desired = Subject(case, output, route, actual), self._reference.result(case)
        pairs = pair_up(self._reference.signature, case, output, actual, desired)
        if fault := _interface_fault(subject, pairs):
            return Judgement(finding=fault)
        if pairs[0].desired.dtype.kind != "f":
            return self._exact(subject, pairs, desired)
        measured = distance(pairs)
        if measured.actual_not_finite:
            step = next(index for index, error in enumerate(measured.by_step) if not isfinite(error))
            measurement = Measurement(output=output.name, route=route, rule="calibrated", agrees=False)
            return Judgement(
                measurement, subject.fault("not_finite", "is NaN or infinite where the original's is not", step)
            )
        if measured.desired_has_nan:
            return Judgement(doubt=f"the original's {output.name} is NaN")
        if limits := self._tolerances.for_output(output.name):
            return self._by_user(subject, pairs, measured, *limits)
        return self._by_noise(subject, pairs, measured)

    def _by_noise(self, subject: Subject, pairs: Sequence[Pair], measured: Distance) -> Judgement:
        name, error = subject.output.name, measured.error
        confirmed = self._confirmed_limits.setdefault(name, [])
        # Once the verdict is certain, measuring the noise of each grossly wrong case again only costs time.
        beyond_doubt = len(confirmed) >= _CONFIRMATIONS and error > _BEYOND_DOUBT * max(confirmed)
        bound = self._reference.bound_on_floor(subject.output)
        amply_within = bound and 2 * error <= self.multiple * bound  # or a safe pass would look narrow
        for noise in [bound] if amply_within else self._reference.noise_estimates(subject.case, subject.output):
            if error <= self.multiple * noise or beyond_doubt or not noise <= self.largest_noise:
                break
        if not noise <= self.largest_noise:
            return Judgement(
                doubt=f"rounding alone moves the original's {name} by {noise:.1e}, which can hide anything"
            )
        limit = self.multiple * noise
        step = next((index for index, each in enumerate(measured.by_step) if not each <= limit), None)
        numbers = {"error": error, "limit": limit, "noise": noise}
        measurement = self._measurement(subject, pairs, measured, "calibrated", numbers, step, limit * measured.scale)
        if step is None:
            return Judgement(measurement, blank=not measured.scale)
        if not beyond_doubt:
            confirmed.append(limit)
        message = f"differs by {error:.2e} of its size, where rounding explains {limit:.2e},"
        return Judgement(measurement, subject.fault("tolerance", message, step))

    def _by_user(
        self, subject: Subject, pairs: Sequence[Pair], measured: Distance, atol: float, rtol: float
    ) -> Judgement:
        excess = worst_excess(pairs, atol, rtol)
        numbers, step = {"error": excess.difference, "limit": excess.allowed}, excess.first_step_beyond
        measurement = self._measurement(subject, pairs, measured, "user", numbers, step, excess.allowed)
        if step is None:
            return Judgement(measurement)
        message = f"differs by {excess.difference:.3g}, where the tolerance allows {excess.allowed:.3g},"
        return Judgement(measurement, subject.fault("tolerance", message, step))

    def _measurement(
        self,
        subject: Subject,
        pairs: Sequence[Pair],
        measured: Distance,
        rule: str,
        numbers: dict[str, float],
        step: int | None,
        allowed: float,
    ) -> Measurement:
        numbers = numbers | {"max_abs_difference": measured.max_abs_difference}
        return Measurement.model_validate(
            {
                "output": subject.output.name,
                "route": subject.route,
                "rule": rule,
                "agrees": step is None,
                "first_differing_step": step if subject.case.steps else None,
                "task_metrics": self._task_metrics(subject, pairs, 2 * allowed),
                **{key: value if isfinite(value) else None for key, value in numbers.items()},
            }
        )

    def _task_metrics(self, subject: Subject, pairs: Sequence[Pair], margin: float) -> dict[str, float]:
        signature, desired = self._reference.signature, self._reference.result(subject.case)

        def pairs_of(name: str) -> list[Pair]:
            return pair_up(signature, subject.case, Output(name), subject.actual, desired)

        return task_metrics(signature, subject.output.name, pairs, margin, pairs_of)

    def _exact(self, subject: Subject, pairs: Sequence[Pair], desired: Spooled) -> Judgement:
        counts = []
        for step, pair in enumerate(pairs):
            differing = unexplained(pair.actual, pair.desired, self._scores(desired, step))
            counts.append(int((differing if pair.mask is None else differing[pair.mask]).sum()))
        measurement = Measurement(
            output=subject.output.name,
            route=subject.route,
            rule="exact",
            agrees=not any(counts),
            error=sum(counts),
            limit=0,
        )
        if not any(counts):
            return Judgement(measurement)
        if max(self._reference.noise_estimates(subject.case, subject.output)) > self._reference.noise_floor(
            subject.output
        ):
            return Judgement(doubt=f"rounding alone changes the original's {subject.output.name}")
        first = next(index for index, count in enumerate(counts) if count)
        return Judgement(measurement, subject.fault("output_mismatch", f"has {sum(counts)} unequal values", first))

    def _scores(self, desired: Spooled, step: int) -> list[tuple[Array, float]]:
        scores = []
        for output in self._reference.signature.outputs:
            for values in desired.output(output.name)[step : step + 1]:
                if values.dtype.kind == "f":
                    scale = distance([Pair(values, values)]).scale
                    scores.append((values, 2 * self.multiple * self._reference.noise_floor(output) * scale))
        return scores


def _interface_fault(subject: Subject, pairs: Sequence[Pair]) -> Finding | None:
    if not pairs:
        return subject.fault("output_mismatch", "is missing")
    for step, pair in enumerate(pairs):
        ours, theirs = pair.actual, pair.desired
        if ours.shape != theirs.shape:
            return subject.fault("shape", f"has the shape {list(ours.shape)} instead of {list(theirs.shape)}", step)
        both_integers = np.issubdtype(ours.dtype, np.integer) and np.issubdtype(theirs.dtype, np.integer)
        if ours.dtype != theirs.dtype and not both_integers:
            return subject.fault("output_mismatch", f"is {ours.dtype} instead of {theirs.dtype}", step)
    return None
