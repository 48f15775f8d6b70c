"""Measures the inner values of graphs on the cases: to keep large ones out of float16, or to find them in it."""

from collections.abc import Callable, Iterator, Sequence
from math import isinf
from pathlib import Path
from typing import TypeVar

import onnx

from onnxproof.core.case import Case
from onnxproof.core.graph_walk import all_graphs
from onnxproof.core.report import Finding, Untested
from onnxproof.core.text import some_of
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.recording import LARGEST_FLOAT16, Recorder, find_large_values, measure_peaks
from onnxproof.processes.hosts import Child
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import LimitError, WorkError
from onnxproof.verifier.suite import Suite

Result = TypeVar("Result")

# Every inner value of a run is held at once, so the work of a case bounds its memory.
_MOST_WORK_IN_USUAL_RUNS = 10


def holds_float16(bundle: Bundle) -> bool:
    tensors = (each for file in bundle.graphs for graph in all_graphs(file.model.graph) for each in graph.initializer)
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in tensors)


def peaks_on_cases(suite: Suite, candidate: Candidate, spool: Path) -> dict[Path, dict[str, float]]:
    """The largest magnitude of each value of each graph."""
    measured = _on_each_program(suite, candidate, spool, measure_peaks)
    return {path: peaks for found in measured for path, peaks in found.items()}


def overflow(suite: Suite, candidate: Candidate, spool: Path) -> Finding | Untested | str | None:
    """A finding if a float16 value overflows, a warning if one comes close, or why that could not be measured."""
    try:
        large = [each for found in _on_each_program(suite, candidate, spool, find_large_values) for each in found]
    except LimitError:
        raise
    except WorkError as error:
        why = f"the graph does not run on the CPU with its inner values exposed ({error.summary})"
        return Untested(what="overflow of float16 values", why=why)
    if first := next((each for each in large if isinf(each.peak)), None):
        message = (
            f"{first.node} in {first.graph} overflows float16 in the case {first.case}. A provider that computes it "
            "in float32 hides that, and others do not. Keep that node, and those that read it, in float32."
        )
        return Finding(kind="not_finite", message=message, case=first.case, nodes=(first.node,), graph=first.graph)
    if not large:
        return None
    return (
        f"Float16 ends at {LARGEST_FLOAT16:.0f}, and on these cases values reach {max(x.peak for x in large):.0f} "
        f"({some_of(each.node for each in large)}). Other inputs may overflow."
    )


def _on_each_program(
    suite: Suite, candidate: Candidate, spool: Path, measure: Callable[[Recorder, Sequence[Case]], Result]
) -> Iterator[Result]:
    cases = _measured_cases(suite)
    effort = Effort(sum(map(suite.signature.work_of, cases)), candidate.bundle.bytes, slow=True)
    for program in candidate.programs:
        with Child(Recorder, program, spool) as child:
            yield child.call(measure, cases, effort=effort)


def _measured_cases(suite: Suite) -> list[Case]:
    """The essential cases, real samples and the user's own, and the largest other one that is affordable."""
    signature = suite.signature
    names = {case.name for case in suite.essential} | suite.required
    accepted = [case for case in suite.cases if suite.expected.accepts(case)]
    work = {case.name: signature.work_of(case, with_calls=False) for case in accepted}
    affordable = [name for name in work if work[name] <= _MOST_WORK_IN_USUAL_RUNS * signature.work]
    largest = max(affordable, key=work.__getitem__, default=None)
    return [case for case in accepted if case.name in names or case.real or case.name == largest]
