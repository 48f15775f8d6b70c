"""Verifies graphs of reduced precision: the same cases as for float32, under the rule for that precision."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from onnxproof.cases.built_in import is_synthetic, sample_set
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.precision import Precision, is_judged_by_agreement
from onnxproof.core.progress import Progress
from onnxproof.core.signature import Signature
from onnxproof.graphs.candidate import Candidate
from onnxproof.verifier.agreement_rule import FEWEST_ROWS, AgreementJudge
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.given_cases import GivenCases
from onnxproof.verifier.half_rule import HalfJudge
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.tally import Outcome
from onnxproof.verifier.verification import Verification

_BUILT_IN = "Agreement was measured on a few built-in samples. Give your own with --inputs: they say more."
_COMPUTED = "Agreement was measured on synthetic samples. Give real images or audio with --inputs: they say more."


def verify_reduced(
    suite: Suite, candidate: Candidate, runs: Sequence[CandidateRuns], precision: Precision, progress: Progress
) -> Outcome:
    options = suite.options
    if not is_judged_by_agreement(precision):
        half = HalfJudge(suite.reference, suite.calibration, precision, options.tolerances)
        return Verification(suite, candidate, runs, progress, half).run()
    samples = [case for case in suite.cases if case.real and case.name in suite.required]
    built_in = [] if samples and _suffice(samples, suite.signature) else _built_in_cases(suite)
    names = {case.name for case in (*samples, *built_in)}
    computed = not samples and is_synthetic(suite.signature)
    judge = AgreementJudge(suite.reference, names, precision, options.limits, options.tolerances, computed)
    suite.add_suspects(candidate.graphs)  # before the copy, so that later variants get them too
    extended = copy(suite)
    extended.cases = [*suite.cases, *built_in]
    outcome = judge.conclude(Verification(extended, candidate, runs, progress, judge).run())
    note = _COMPUTED if computed else _BUILT_IN
    return replace(outcome, notes=(*outcome.notes, note)) if built_in and not samples else outcome


def _suffice(samples: Sequence[Case], signature: Signature) -> bool:
    """Texts are added until a lost mask and a broken cache would show. Computed samples would only raise alarms."""
    masks = [spec.name for spec in signature.inputs if spec.role == "mask"]
    padded = not masks or any(not case.inputs[name].all() for case in samples for name in masks)
    cached = signature.decoding if signature.decoding and signature.decoding.cached else None
    stepped = not cached or sum(len(c.inputs[cached.tokens]) * sum(c.steps[1:]) for c in samples) >= FEWEST_ROWS
    return (padded and stepped) or is_synthetic(signature)


def _built_in_cases(suite: Suite) -> list[Case]:
    """None if the model has no processor for them, or if the user's ranges rule them out."""
    if not any(case.real for case in suite.cases):
        return []
    try:
        cases = GivenCases(suite.signature, sample_set(suite.signature), suite.preprocess, suite.options.seed).cases
    except OnnxproofError:
        return []
    suite.reference.start(cases)
    return cases
