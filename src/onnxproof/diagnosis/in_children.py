"""The pieces of a diagnosis that run in the runtime's or the original's process."""

import re
from collections.abc import Collection
from pathlib import Path

import onnx

from onnxproof.core.case import Case
from onnxproof.core.graph_walk import all_graphs
from onnxproof.diagnosis.by_node import locate_node
from onnxproof.diagnosis.not_finite import first_not_finite
from onnxproof.diagnosis.place import Place, node_names
from onnxproof.diagnosis.scopes import find_borders, owners, scope_of
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.pipeline import Pipeline
from onnxproof.graphs.recording import Recorder, Recording, all_values, no_values
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.reference_evaluator import ReferenceSession
from onnxproof.sources.onnx.original import OnnxOriginal
from onnxproof.sources.original import Original


def module_names(original: Original) -> set[str] | None:
    """None for an original that is not made of PyTorch modules."""
    named_modules = getattr(getattr(original, "module", None), "named_modules", None)
    return {name for name, _ in named_modules()} if named_modules else None


def run_unoptimised(recorder: Recorder, case: Case) -> Spooled:
    return recorder.record(case, no_values).outputs


def run_on_reference_evaluator(recorder: Recorder, case: Case) -> Spooled:
    pipeline = Pipeline(recorder.decoding, ReferenceSession)
    pipeline.open(recorder.route)
    return Spooled.write(pipeline.run(case), recorder.spool)


def record(recorder: Recorder, case: Case, modules: Collection[str] | None, optimised: bool) -> Recording:
    """The values at the borders of those modules, or all values."""

    def at_borders(graph: onnx.GraphProto) -> set[str]:
        return find_borders(graph, owners(graph.node, modules or ())).values

    return recorder.record(case, all_values if modules is None else at_borders, optimised)


def locate_difference(original: Original, case: Case, recording: Recording, spool: Path) -> Place:
    if isinstance(original, OnnxOriginal):
        recorder = Recorder(original.route, original.describe().signature.decoding, spool)
        return locate_node(recorder.record(case, all_values), recording)
    if module_names(original) is None:
        return Place("The original has no modules that the graph's nodes can be aligned with, so none is named.")
    from onnxproof.diagnosis.by_module import locate_module

    return locate_module(original, case, recording)  # type: ignore[arg-type]


def locate_not_finite(original: Original, case: Case, recording: Recording, spool: Path) -> Place:
    found = first_not_finite(recording)
    if found is None:
        return Place("No node makes NaN or infinity when its value is exposed.")
    call, node, what = found
    module, cause = _module_of(original, call.graph, node), f"This {node.op_type} is the first node that makes {what}."
    if module and module_names(original):
        from onnxproof.diagnosis.by_module import changed_weight

        change = changed_weight(original, module, call, [node])  # type: ignore[arg-type]
        cause = f"{cause} {change}" if change else cause
    return Place(cause, module, node_names([node]))


def locate_crash(original: Original, paths: list[Path], message: str) -> Place:
    """ONNX Runtime's message names the node."""
    named = re.search(r"Name:'([^']+)'|Node \(([^)]+)\)", message)
    for graph in (graph for path in paths for graph in all_graphs(read_graph(path).model.graph)) if named else ():
        for node in graph.node:
            if named and node.name in named.groups():
                return Place(
                    f"The runtime stops at this {node.op_type}.", _module_of(original, graph, node), (node.name,)
                )
    return Place("The runtime's message names no node of the graph.")


def locate_dropout(original: Original, path: Path, result: str) -> Place:
    graphs = all_graphs(read_graph(path).model.graph)
    graph, node = next((graph, node) for graph in graphs for node in graph.node if result in node.output)
    return Place("This Dropout is in training mode.", _module_of(original, graph, node), node_names([node]))


def _module_of(original: Original, graph: onnx.GraphProto, node: onnx.NodeProto) -> str | None:
    modules = module_names(original)
    return (scope_of(node) if modules is None else owners(graph.node, modules)[list(graph.node).index(node)]) or None
