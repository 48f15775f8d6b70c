"""Lets a tool work on each branch of a merged decoder as on a plain graph. The tools mishandle subgraphs."""

import hashlib
from collections.abc import Callable, Mapping

import onnx

from onnxproof.core.graph_names import USE_CACHE_BRANCH
from onnxproof.core.graph_walk import all_graphs, names_read

Tool = Callable[[onnx.ModelProto], onnx.ModelProto]


def through_branches(model: onnx.ModelProto, tool: Tool) -> onnx.ModelProto:
    """The branches share their weights again afterwards, wherever the tool made the same of them."""
    nodes = model.graph.node
    if len(nodes) != 1 or nodes[0].op_type != "If" or nodes[0].input[0] != USE_CACHE_BRANCH:
        return tool(model)
    weights: dict[bytes, onnx.TensorProto] = {}
    opsets = {each.domain: each.version for each in model.opset_import}
    for attribute in nodes[0].attribute:
        changed = tool(_as_model(model, attribute.g))
        opsets = {each.domain: each.version for each in changed.opset_import} | opsets
        attribute.g.CopyFrom(_as_branch(changed.graph, attribute.name, weights))
    del model.graph.initializer[:], model.graph.value_info[:], model.opset_import[:]
    model.graph.initializer.extend(weights.values())
    model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())
    return model


def _as_model(merged: onnx.ModelProto, branch: onnx.GraphProto) -> onnx.ModelProto:
    outer = merged.graph
    read = {name for node in branch.node for name in names_read(node)}
    graph = onnx.helper.make_graph(
        branch.node,
        branch.name,
        [value for value in outer.input if value.name in read],
        branch.output,
        [tensor for tensor in (*outer.initializer, *branch.initializer) if tensor.name in read],
        value_info=branch.value_info,
    )
    return onnx.helper.make_model(graph, opset_imports=merged.opset_import, ir_version=merged.ir_version)


def _as_branch(graph: onnx.GraphProto, label: str, weights: dict[bytes, onnx.TensorProto]) -> onnx.GraphProto:
    """Moves the graph's weights to `weights`. Names that a tool made up may mean other things in the other branch."""
    renamed = {name: f"{label}/{name}" for node in graph.node for name in node.output if name}
    taken = {tensor.name for tensor in weights.values()}
    for tensor in graph.initializer:
        name = tensor.name
        tensor.name = ""
        content = hashlib.sha256(tensor.SerializeToString()).digest()
        tensor.name = f"{label}/{name}" if name in taken else name
        renamed[name] = weights.setdefault(content, tensor).name
    branch = onnx.helper.make_graph(graph.node, label, [], graph.output)
    _rename(branch, renamed)
    return branch


def _rename(root: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    for graph in all_graphs(root):
        for value in graph.output:
            value.name = renamed.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
