"""Lets a tool work on each branch of a merged decoder as on a plain graph. The tools mishandle subgraphs."""

from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, LiftSubgraphInitializersToMainGraphPass


def through_branches(merged: onnx.ModelProto, tool: Callable[[onnx.ModelProto], onnx.ModelProto]) -> onnx.ModelProto:
    """The model with `tool` applied to both branches. They share a weight again wherever it made the same of it."""
    model = ir.from_proto(merged)
    attributes, inputs = model.graph[0].attributes, {value.name: value for value in model.graph.inputs}
    for label, attribute in list(attributes.items()):
        branch = ir.from_proto(tool(_as_model(model, attribute.as_graph()))).graph
        for value in branch.inputs:
            value.replace_all_uses_with(inputs[value.name])
        branch.inputs.clear()
        for value in (value for node in branch for value in node.outputs if value.name):
            value.name = f"{label}/{value.name}"  # a name that the tool made up may be in the other branch too
        # The next tool needs types, and ONNX infers none for ONNX Runtime's own operators.
        for node in branch:
            for value in (value for value in node.outputs if not value.is_graph_output()):
                value.type, value.shape = None if onnx.defs.has(node.op_type, node.domain) else value.type, None
        branch.name, attributes[label] = label, ir.AttrGraph(label, branch)
        model.opset_imports.update(branch.opset_imports | model.opset_imports)
    model.graph.initializers.clear()
    ir.passes.Sequential(LiftSubgraphInitializersToMainGraphPass(), DeduplicateHashedInitializersPass())(model)
    return _serialised(model)


def _as_model(merged: ir.Model, branch: ir.Graph) -> onnx.ModelProto:
    outer, read = merged.graph, {value for node in branch.all_nodes() for value in node.inputs}
    view = ir.GraphView(
        [value for value in outer.inputs if value in read],
        branch.outputs,
        nodes=branch,
        initializers=[each for each in (*outer.initializers.values(), *branch.initializers.values()) if each in read],
        opset_imports=merged.opset_imports,
        name=branch.name,
    )
    return _serialised(ir.Model(view, ir_version=merged.ir_version))  # type: ignore[arg-type]


def _serialised(model: ir.Model) -> onnx.ModelProto:
    """The model as protobuf. Weights get no declared type, which goes stale when a tool converts one."""
    for value in model.graph.initializers.values():
        value.type = value.shape = None
    return ir.to_proto(model)
