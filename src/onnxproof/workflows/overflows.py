"""Measures the inner values of graphs on the cases: to keep large ones out of float16, or to find them in it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import isinf
from pathlib import Path
from typing import TypeVar

from onnxproof.core.case import Case
from onnxproof.core.report import Finding, Untested
from onnxproof.core.text import some_of
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.recording import Recorder
from onnxproof.passes.ranges import LARGEST_FLOAT16, find_large_values, measure_peaks
from onnxproof.processes.hosts import Child
from onnxproof.processes.messages import WorkError
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.tally import Outcome

Result = TypeVar("Result")

# Every inner value of a run is held at once, so the work of a case bounds its memory.
_MOST_WORK_IN_USUAL_RUNS = 10
_MOST_NAMED = 3


def peaks_on_cases(suite: Suite, candidate: Candidate) -> dict[Path, dict[str, float]]:
    peaks: dict[Path, dict[str, float]] = {}
    for found in _on_each_route(suite, candidate, measure_peaks):
        peaks |= found
    return peaks


def with_overflows(outcome: Outcome, suite: Suite, candidate: Candidate) -> Outcome:
    """An overflow on a case is a finding even where the outputs agree, and a value close to one is a warning."""
    try:
        large = [each for found in _on_each_route(suite, candidate, find_large_values) for each in found]
    except WorkError as error:
        why = f"the graph does not run on the CPU with its inner values exposed ({error.summary})"
        return replace(outcome, untested=(*outcome.untested, Untested(what="overflow of float16 values", why=why)))
    if infinite := [each for each in large if isinf(each.peak)]:
        first = infinite[0]
        message = (
            f"{first.node} in {first.graph} overflows float16 in the case {first.case}. A provider that computes it "
            "in float32 hides that, and others do not. Keep that node, and those that read it, in float32."
        )
        finding = Finding(kind="not_finite", message=message, case=first.case, cases=(first.case,), nodes=(first.node,))
        return replace(outcome, verdict="fail", reason=message, findings=(finding, *outcome.findings))
    if not large:
        return outcome
    warning = (
        f"Float16 ends at {LARGEST_FLOAT16:.0f}, and on these cases values reach {max(x.peak for x in large):.0f} "
        f"({some_of([each.node for each in large], _MOST_NAMED)}). Other inputs may overflow."
    )
    return replace(outcome, notes=(*outcome.notes, warning))


def _on_each_route(
    suite: Suite, candidate: Candidate, measure: Callable[[Recorder, Sequence[Case]], Result]
) -> Iterator[Result]:
    cases = _telling_cases(suite)
    for route in candidate.routes:
        with Child(Recorder, route, candidate.signature.decoding, suite.reference.spool) as child:
            yield child.call(measure, cases)


def _telling_cases(suite: Suite) -> list[Case]:
    """The essential cases, real samples and the user's own, and the largest other one that is affordable."""
    signature = suite.signature

    def work(case: Case) -> float:
        return signature.estimate_work(signature.sizes_of(case.shapes), calls=0)

    names = {case.name for case in suite.essential} | suite.required
    accepted = [case for case in suite.cases if suite.reference.accepts(case)]
    affordable = [case for case in accepted if work(case) <= _MOST_WORK_IN_USUAL_RUNS * signature.work]
    largest = max(affordable, key=work, default=None)
    return [case for case in accepted if case.name in names or case.real or case is largest]
