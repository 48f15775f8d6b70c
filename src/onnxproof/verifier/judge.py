"""Holds one output of one case to its limit: the user's tolerance if there is one, and else the rule's."""

from collections import defaultdict
from math import isfinite

import numpy as np

from onnxproof.comparison.distance import Distance, distance, worst_excess
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.report import Finding
from onnxproof.core.signature import Output
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.pairing import pair_up, widened
from onnxproof.verifier.reference import Expectations
from onnxproof.verifier.rules.agreement import AgreementRule
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.rules.rule import Doubt, Judgement, Observation

# A new rule joins these, so that saved cases can name it.
AnyRule = NoiseRule | AgreementRule


class Judge:
    """Makes the checks that hold under any rule, such as those of shapes and NaN, and leaves the values to the rule."""

    def __init__(self, rule: AnyRule, expected: Expectations, tolerances: Tolerances) -> None:
        self.rule, self._expected, self._tolerances = rule, expected, tolerances
        self._exceeded_limits: dict[str, list[float]] = defaultdict(list)

    def judge(self, case: Case, output: Output, route: str, runtime: str, actual: Spooled) -> Judgement:
        expected = self._expected
        pairs = pair_up(expected.signature, case, output, actual, expected.result(case))
        if self.rule.precision != "fp32":
            pairs = list(map(widened, pairs))
        seen = Observation(case, output, route, runtime, actual, pairs)
        if fault := _interface_fault(seen):
            return Judgement(finding=fault)
        if pairs[0].desired.dtype.kind != "f":
            return self.rule.judge_labels(seen, expected)
        measured = distance(pairs)
        if measured.actual_not_finite:
            step = next(index for index, error in enumerate(measured.by_step) if not isfinite(error))
            fault = seen.fault("not_finite", "is NaN or infinite where the original's is not", step)
            return Judgement(seen.measurement("calibrated", agrees=False), fault)
        if measured.desired_has_nan:
            return Judgement(doubt=Doubt(f"the original's {output.name} is NaN"))
        if limits := self._tolerances.for_output(output.name):
            return self._by_user(seen, measured, *limits)
        exceeded = self._exceeded_limits[output.name]
        judgement = self.rule.judge_floats(seen, measured, expected, exceeded)
        if judgement.finding and judgement.measurement and judgement.measurement.limit:
            exceeded.append(judgement.measurement.limit)
        return judgement

    def _by_user(self, seen: Observation, measured: Distance, atol: float, rtol: float) -> Judgement:
        excess = worst_excess(seen.pairs, atol, rtol)
        numbers, step = {"error": excess.difference, "limit": excess.allowed}, excess.first_step_beyond
        measurement = seen.bounded(self._expected, "user", measured, step, excess.allowed, **numbers)
        if step is None:
            return Judgement(measurement)
        message = f"differs by {excess.difference:.3g}, where the tolerance allows {excess.allowed:.3g},"
        return Judgement(measurement, seen.fault("tolerance", message, step))


def _interface_fault(seen: Observation) -> Finding | None:
    if not seen.pairs:
        return seen.fault("output_mismatch", "is missing")
    for step, pair in enumerate(seen.pairs):
        ours, theirs = pair.actual, pair.desired
        if ours.shape != theirs.shape:
            return seen.fault("shape", f"has the shape {list(ours.shape)} instead of {list(theirs.shape)}", step)
        both_integers = np.issubdtype(ours.dtype, np.integer) and np.issubdtype(theirs.dtype, np.integer)
        if ours.dtype != theirs.dtype and not both_integers:
            return seen.fault("output_mismatch", f"is {ours.dtype} instead of {theirs.dtype}", step)
    return None
