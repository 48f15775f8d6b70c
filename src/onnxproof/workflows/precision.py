"""Chooses the rule for graphs that someone else made, and says which it chose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_walk import all_graphs
from onnxproof.core.precision import Precision, is_judged_by_agreement
from onnxproof.core.progress import Progress
from onnxproof.core.signature import Signature
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.layout import Layout
from onnxproof.graphs.stored_precision import stored_precision
from onnxproof.runtimes.half_types import require_type_runs
from onnxproof.sources.onnx.original import read_original
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.tally import Outcome
from onnxproof.workflows.checking import Checker
from onnxproof.workflows.overflows import with_overflows


@dataclass(frozen=True)
class ChosenRule:
    precision: Precision
    graphs: Sequence[GraphFile]
    notes: tuple[str, ...]

    def check(self, checker: Checker, layout: Layout, signature: Signature, progress: Progress) -> Outcome:
        outcome = checker.check(layout, signature, precision=self.precision)
        ran = outcome.cases and all(each.kind in ("tolerance", "not_finite") for each in outcome.findings)
        if self.precision != "fp32" and ran and checker.suite and any(map(_holds_float16, self.graphs)):
            progress("Measuring the float16 values")
            candidate = bind_candidate(layout, list(self.graphs), signature, checker.names)
            outcome = with_overflows(outcome, checker.suite, candidate)
        return replace(outcome, precision=self.precision, notes=(*self.notes, *outcome.notes))


def choose_rule(graphs: Sequence[GraphFile], original: Checkpoint, check: CheckOptions) -> ChosenRule:
    """Refuses what cannot be checked, before the original is loaded."""
    stored = stored_precision(graphs)
    # Against an ONNX original that is stored alike, the compression has been paid for already.
    alike = original.framework == "onnx" and stored_precision(read_original(original)[1]).precision == stored.precision
    precision = check.precision or ("fp32" if alike else stored.precision)
    check.limits.require_use([precision])
    require_type_runs(stored.precision, check.run)
    if check.save_cases and precision != "fp32":
        raise OnnxproofError(
            f"--save-cases saves float32 limits, which do not suit a graph in {precision}. "
            "Drop it, or give --precision fp32 and your own --atol."
        )
    rule = "limits on task agreement" if is_judged_by_agreement(precision) else f"the original's noise in {precision}"
    notes: tuple[str, ...] = ()
    if alike and precision == "fp32" != stored.precision:
        notes = (f"Both are stored as {stored.precision}, so the graph is held to the original's own noise.",)
    elif precision != stored.precision:
        notes = (f"The weights are stored as {stored.precision}. --precision {precision} holds the graph to {rule}.",)
    elif precision != "fp32":
        notes = (
            f"{stored.share:.0%} of the layers' weights are stored as {precision}, so the graph is held to {rule}. "
            "--precision chooses another rule.",
        )
    return ChosenRule(precision, graphs, notes)


def _holds_float16(file: GraphFile) -> bool:
    tensors = (tensor for graph in all_graphs(file.model.graph) for tensor in graph.initializer)
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in tensors)
