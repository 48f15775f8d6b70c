"""Model-local functions, written out where they are called, so that whatever reads a graph sees their nodes."""

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

import onnx

from onnxproof.core.graph_walk import all_nodes, subgraphs


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model without functions. It changes `model`, and raises ValueError if a function calls itself."""
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    calls = {key: set(map(_callee, _within(each.node))) for key, each in functions.items()}
    TopologicalSorter(calls).prepare()
    for node in _within([*model.graph.node, *(node for each in model.functions for node in each.node)]):
        if function := functions.get(_callee(node)):  # the inliner drops the defaults of attributes
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(each for each in function.attribute_proto if each.name not in given)
    # The inliner passes over a function of another opset, though a valid one means the same in the model's.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in (entry for each in model.functions for entry in each.opset_import):
        if entry.domain not in versions:
            model.opset_import.append(entry)
        entry.version = versions.setdefault(entry.domain, entry.version)
    return inline_local_functions(model)


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        yield from (inner for graph in subgraphs(node) for inner in all_nodes(graph))
