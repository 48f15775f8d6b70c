"""Rewrites a graph for an older opset than the one that the translator writes."""

from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import DEFAULT_OPSET
from onnxproof.exporters.torch.editing import computed, constant, turn_into

_REDUCTIONS_WITH_AXES_INPUT_FROM_18 = {
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
}
# Attributes that older opsets lack, with the value that means what those do anyway.
_DEFAULTS = {"noop_with_empty_axes": 0, "antialias": 0, "keep_aspect_ratio_policy": "stretch", "reduction": "none"}


def lower_opset(model: ir.Model, opset: int) -> None:
    """Rewrite the model in place. ONNX's own converter has no way down for layer normalisation."""
    for node in list(model.graph):
        _lower(model.graph, node, opset)
    for node in model.graph:
        _require_known(node, opset)
    model.opset_imports[""] = opset


def _lower(graph: ir.Graph, node: ir.Node, opset: int) -> None:
    attributes = node.attributes
    for name, default in _DEFAULTS.items():
        if name in attributes and attributes[name].value == default:
            del attributes[name]
    if node.op_type in _REDUCTIONS_WITH_AXES_INPUT_FROM_18 and len(node.inputs) > 1:
        if (axes := node.inputs[1]) is not None and axes.const_value is not None:
            node.resize_inputs(1)
            if axes.const_value.size:
                attributes.add(ir.AttrInt64s("axes", axes.const_value.numpy().ravel().tolist()))
    elif node.op_type == "Split":
        attributes.pop("num_outputs", None)
    elif node.op_type == "LayerNormalization" and opset < 17 and attributes.get_int("axis", -1) < 0:
        _spell_out_layer_normalization(graph, node)
    elif node.op_type == "Shape" and opset < 15 and attributes:
        start, end = attributes.get_int("start", 0), attributes.get_int("end", 1 << 30)
        whole = computed(f"{node.outputs[0].name}_whole", "Shape", *node.inputs, before=node)
        turn_into(node, "Slice", whole, constant(graph, [start]), constant(graph, [end]))


def _spell_out_layer_normalization(graph: ir.Graph, node: ir.Node) -> None:
    x, scale, *bias = (value for value in node.inputs if value is not None)
    result, add = node.outputs[0].name, partial(computed, before=node)
    axes = list(range(node.attributes.get_int("axis", -1), 0))
    epsilon = constant(graph, node.attributes.get_float("epsilon", 1e-5), np.float32)
    centred = add(f"{result}_centred", "Sub", x, add(f"{result}_mean", "ReduceMean", x, axes=axes))
    variance = add(f"{result}_variance", "ReduceMean", add(f"{result}_square", "Mul", centred, centred), axes=axes)
    spread = add(f"{result}_spread", "Sqrt", add(f"{result}_padded", "Add", variance, epsilon))
    normal = add(f"{result}_normal", "Div", centred, spread)
    if bias:
        turn_into(node, "Add", add(f"{result}_scaled", "Mul", normal, scale), *bias)
    else:
        turn_into(node, "Mul", normal, scale)


def _require_known(node: ir.Node, opset: int) -> None:
    if node.domain:
        return
    schema = onnx.defs.get_schema(node.op_type, opset) if onnx.defs.has(node.op_type, opset) else None
    if not schema or len(node.inputs) > schema.max_input or not set(node.attributes) <= set(schema.attributes):
        raise OnnxproofError(
            f"Opset {opset} cannot express this model's {node.op_type} (in {node.name or 'its top module'}). "
            f"Leave --opset at {DEFAULT_OPSET}, or go higher."
        )
