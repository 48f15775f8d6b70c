"""Rewrites a graph for an older opset than the one that the translator writes."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node

from onnxproof.core.case import Array
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import DEFAULT_OPSET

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
_DEFAULTS = {"noop_with_empty_axes": 0, "antialias": 0, "keep_aspect_ratio_policy": b"stretch", "reduction": b"none"}


def lower_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """ONNX's own converter has no way down for layer normalisation, which nearly every model has."""
    graph = model.graph
    rewriter = _Rewriter(graph, opset)
    nodes = []
    for node in graph.node:
        for rewritten in rewriter.rewrite(node):
            rewritten.name = node.name
            _require_known(rewritten, opset)
            nodes.append(rewritten)
    lowered = onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    model.graph.CopyFrom(lowered)
    next(entry for entry in model.opset_import if not entry.domain).version = opset
    return model


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, opset: int) -> None:
        self._graph, self._opset = graph, opset
        self._constants = {tensor.name: tensor for tensor in graph.initializer}

    def rewrite(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        given = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        kept = {name: value for name, value in given.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}
        if node.op_type in _REDUCTIONS_WITH_AXES_INPUT_FROM_18 and set(node.input[1:]) <= {"", *self._constants}:
            axes = [
                onnx.numpy_helper.to_array(self._constants[name]).ravel().tolist() for name in node.input[1:] if name
            ]
            yield make_node(
                node.op_type, node.input[:1], node.output, axes=axes[0] if axes and axes[0] else None, **kept
            )
        elif node.op_type == "Split":
            kept.pop("num_outputs", None)
            yield make_node("Split", node.input, node.output, **kept)
        elif node.op_type == "LayerNormalization" and self._opset < 17 and given.get("axis", -1) < 0:
            yield from self._layer_normalization(node, given.get("axis", -1), given.get("epsilon", 1e-5))
        elif node.op_type == "Shape" and self._opset < 15 and given:
            whole = f"{node.output[0]}_whole"
            ends = [
                self._constant(np.array([given.get(name, default)]))
                for name, default in (("start", 0), ("end", 1 << 30))
            ]
            yield make_node("Shape", node.input, [whole])
            yield make_node("Slice", [whole, *ends], node.output)
        else:
            yield make_node(node.op_type, node.input, node.output, domain=node.domain, **kept)

    def _layer_normalization(self, node: onnx.NodeProto, axis: int, epsilon: float) -> Iterator[onnx.NodeProto]:
        x, scale, *bias = filter(None, node.input)
        mean, centred, square, variance, padded, spread, normal, scaled = (
            f"{node.output[0]}_{step}_part" for step in range(8)
        )
        axes = list(range(axis, 0))
        yield make_node("ReduceMean", [x], [mean], axes=axes)
        yield make_node("Sub", [x, mean], [centred])
        yield make_node("Mul", [centred, centred], [square])
        yield make_node("ReduceMean", [square], [variance], axes=axes)
        yield make_node("Add", [variance, self._constant(np.array(epsilon, np.float32))], [padded])
        yield make_node("Sqrt", [padded], [spread])
        yield make_node("Div", [centred, spread], [normal])
        yield make_node("Mul", [normal, scale], [scaled if bias else node.output[0]])
        if bias:
            yield make_node("Add", [scaled, *bias], node.output[:1])

    def _constant(self, value: Array) -> str:
        """Equal values share a name, so that the layers of a stack stay alike."""
        name = f"constant_{value.dtype}_{value.tolist()}"
        if name not in self._constants:
            self._constants[name] = onnx.numpy_helper.from_array(value, name)
            self._graph.initializer.append(self._constants[name])
        return name


def _require_known(node: onnx.NodeProto, opset: int) -> None:
    if node.domain:
        return
    schema = onnx.defs.get_schema(node.op_type, opset) if onnx.defs.has(node.op_type, opset) else None
    if not schema or len(node.input) > schema.max_input or any(a.name not in schema.attributes for a in node.attribute):
        raise OnnxproofError(
            f"Opset {opset} cannot express this model's {node.op_type} (in {node.name or 'its top module'}). "
            f"Leave --opset at {DEFAULT_OPSET}, or go higher."
        )
