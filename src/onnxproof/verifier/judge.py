"""Holds each output of one case to its limit: the user's tolerance if there is one, and else the rule's."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from math import isfinite

import numpy as np

from onnxproof.comparison.distance import Distance, Pair, distance, worst_excess
from onnxproof.comparison.ties import Ties
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.comparison.values import Unlike
from onnxproof.core.case import Arrays, Case
from onnxproof.core.options import FLOAT32_BITS
from onnxproof.core.report import Finding, Untested
from onnxproof.core.signature import Output
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.pairing import pair_up, widened
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE, Expectations, numeric_outputs
from onnxproof.verifier.rules.agreement import AgreementRule
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.rules.rule import Doubt, Judgement, Observation

# A new rule joins these, so that saved cases can name it.
AnyRule = NoiseRule | AgreementRule
_TIES = (
    "The original sorts scores that are tied, and promises no order among them. Their rows were matched as a set, "
    "in one order for all outputs."
)
_TIES_IN_ORDER = (
    "The original sorts scores that are tied, and promises no order among them. It was run with the first of equal "
    "scores first, as ONNX prescribes. In PyTorch's own order it may keep other rows."
)


class Judge:
    """Makes the checks that hold under any rule, such as those of shapes and NaN, and leaves the values to the rule."""

    def __init__(self, rule: AnyRule, expected: Expectations, tolerances: Tolerances) -> None:
        self.rule, self._expected, self._tolerances = rule, expected, tolerances
        self._exceeded_limits: dict[str, list[float]] = defaultdict(list)
        self._usual_scales: dict[str, float] = {}

    def judge_case(self, case: Case, route: str, runtime: str, actual: Spooled) -> dict[Output, Judgement]:
        """All outputs together, since tied rows that change places must do so in each."""
        found = self._judge_with_ties(case, route, runtime, actual)
        if _is_open(found) and len(actual.steps) == 1 and self._expected.put_ties_in_order(case):
            found = self._judge_with_ties(case, route, runtime, actual)
        if self._expected.has_ties_in_order:
            found = {output: replace(each, remark=each.remark or _TIES_IN_ORDER) for output, each in found.items()}
        for output, each in found.items():
            if each.finding and each.measurement and each.measurement.limit:
                self._exceeded_limits[output.name].append(each.measurement.limit)
            elif each.finding and each.finding.kind == "shape" and self._has_no_set_shape(case, output, actual):
                found[output] = Judgement(
                    doubt=Doubt(f"rounding alone changes the shape of the original's {output.name}")
                )
        return found

    def _has_no_set_shape(self, case: Case, output: Output, actual: Spooled) -> bool:
        """Rounding may keep a few rows more or fewer, and explains no more than that."""
        for ours, theirs in zip(
            actual.output(output.name), self._expected.result(case).output(output.name), strict=False
        ):
            sizes = zip(ours.shape, theirs.shape, strict=False)
            if ours.ndim != theirs.ndim or any(abs(size - own) > max(2, own // 10) for size, own in sizes):
                return False
        bits = self.rule.mantissa_bits if isinstance(self.rule, NoiseRule) else FLOAT32_BITS
        return self._expected.rounding_changes_shape(case, output, bits)

    def _judge_with_ties(self, case: Case, route: str, runtime: str, actual: Spooled) -> dict[Output, Judgement]:
        def judged(arrays: Arrays | None = None) -> dict[Output, Judgement]:
            result = actual if arrays is None else Spooled(({**actual.steps[0], **arrays},))
            outputs = self._expected.signature.outputs_of(case.inputs)
            return {each: self.judge(case, each, route, runtime, result) for each in outputs}

        found = judged()
        if _is_open(found) and len(actual.steps) == 1:
            signature = self._expected.signature
            ours, theirs = (numeric_outputs(signature, each) for each in (actual, self._expected.result(case)))
            fits = all(name in ours and ours[name].shape == array.shape for name, array in theirs.items())
            if fits and (ties := self._expected.ties(case)):
                found = _allowing_for(ties, {name: ours[name] for name in theirs}, theirs, judged)
        return found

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
        if not measured.nan_share:
            return self._judge_floats(seen, measured)
        unusable = Judgement(doubt=Doubt(f"the original's {output.name} is NaN"))
        if measured.nan_share == 1:
            return unusable
        judgement = self._judge_floats(replace(seen, pairs=list(map(_without_nan, pairs))), measured)
        if measured.nan_share > 1 / 2 and not judgement.finding:
            return unusable
        return replace(judgement, remark=Untested(what=f"some elements of {output.name}", why="the original's are NaN"))

    def _judge_floats(self, seen: Observation, measured: Distance) -> Judgement:
        name = seen.output.name
        if limits := self._tolerances.for_output(name):
            return self._by_user(seen, measured, *limits)
        judgement = self.rule.judge_floats(seen, measured, self._expected, self._exceeded_limits[name])
        # Runtimes compute a saturated sigmoid to the last bit of 1, and not of the tiny number that it is.
        usual = self._usual_scales.setdefault(name, measured.scale)
        is_slight = measured.max_abs_difference <= NOISE_MULTIPLE * FLOAT32_EPSILON * usual
        if judgement.finding and is_slight and NOISE_MULTIPLE * measured.scale < usual:
            return Judgement(doubt=Doubt(f"the original's {name} is lost in the rounding of its usual size"))
        return judgement

    def _by_user(self, seen: Observation, measured: Distance, atol: float, rtol: float) -> Judgement:
        excess = worst_excess(seen.pairs, atol, rtol)
        numbers, step = {"error": excess.difference, "limit": excess.allowed}, excess.first_step_beyond
        measurement = seen.bounded(self._expected, "user", measured, step, excess.allowed, **numbers)
        if step is None:
            return Judgement(measurement)
        message = f"differs by {excess.difference:.3g}, where the tolerance allows {excess.allowed:.3g},"
        return Judgement(measurement, seen.fault("tolerance", message, step))


def _is_open(found: dict[Output, Judgement]) -> bool:
    return any(each.finding or each.doubt for each in found.values())


def _allowing_for(
    ties: Ties, actual: Arrays, desired: Arrays, judged: Callable[[Arrays], dict[Output, Judgement]]
) -> dict[Output, Judgement]:
    ordered = ties.reordered(actual, desired)
    found = judged(ordered)
    settled = judged(ties.without_open_groups(ordered, desired)) if ties.open_groups else found
    for output, each in found.items():
        if each.finding and each.measurement and (name := output.name) in desired:
            error = distance([Pair(actual[name], desired[name])]).error
            if not settled[output].finding or (name in ties.moved and error <= NOISE_MULTIPLE * ties.moved[name]):
                found[output] = Judgement(doubt=Doubt("tied scores leave it open which rows the original keeps"))
        elif ties.rows and not each.remark:
            found[output] = replace(each, remark=_TIES)
    return found


def _without_nan(pair: Pair) -> Pair:
    """With 0 on both sides where the original is NaN."""
    actual, desired = (np.where(np.isnan(pair.desired), 0, each) for each in (pair.actual, pair.desired))
    return Pair(actual, desired, pair.mask)


def _interface_fault(seen: Observation) -> Finding | None:
    if not seen.pairs:
        return seen.fault("output_mismatch", "is missing")
    for step, pair in enumerate(seen.pairs):
        if isinstance(pair, Unlike):
            return seen.fault("output_mismatch", pair.complaint, step)
        ours, theirs = pair.actual, pair.desired
        if ours.shape != theirs.shape:
            return seen.fault("shape", f"has the shape {list(ours.shape)} instead of {list(theirs.shape)}", step)
        both_integers = np.issubdtype(ours.dtype, np.integer) and np.issubdtype(theirs.dtype, np.integer)
        if ours.dtype != theirs.dtype and not both_integers:
            return seen.fault("output_mismatch", f"is {ours.dtype} instead of {theirs.dtype}", step)
    return None
