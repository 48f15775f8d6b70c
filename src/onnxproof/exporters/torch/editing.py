"""Edits of a weightless `ir.Graph`, in which each weight is a placeholder: an initializer with a shape and no data."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxproof.exporters.recipe import TRANSPOSED
from onnxproof.exporters.torch.weights import bound_weight


def constant(graph: ir.Graph, values: float | Sequence[int], dtype: type = np.int64) -> ir.Value:
    """An initializer. Equal values share one, so that the layers of a stack stay alike."""
    array: Any = np.array(values, dtype)
    name = f"constant_{array.dtype}_{array.tolist()}"
    if name not in graph.initializers:
        graph.register_initializer(ir.Value(name=name, const_value=ir.tensor(array)))
    return graph.initializers[name]


def computed(
    result: str, op_type: str, *inputs: ir.Value | None, before: ir.Node, name: str | None = None, **attributes: Any
) -> ir.Value:
    """The value named `result`, of a new node. Unless it is given a `name`, that has the name of `before`."""
    value = ir.Value(name=result)
    before.prepend(ir.node(op_type, inputs, attributes, outputs=[value], name=before.name if name is None else name))
    return value


def turn_into(node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> None:
    """Give a node another operator. It keeps its name and outputs."""
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.clear()
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})


def renamed_copy(value: ir.Value, name: str | None) -> ir.Value:
    """A value of the same type and shape, which nothing makes or reads yet."""
    shape = None if value.shape is None else value.shape.copy()
    return ir.Value(name=name, type=value.type, shape=shape, const_value=value.const_value)


def prune(model: ir.Model) -> None:
    """Remove the nodes, weights and inputs that no output needs."""
    RemoveUnusedNodesPass()(model)
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)


def make_placeholder(value: ir.Value) -> None:
    assert value.dtype is not None and value.shape is not None
    value.const_value = ir.ExternalTensor("", None, None, value.dtype, shape=value.shape.copy(), name=str(value.name))


def placeholders(graph: ir.Graph) -> dict[ir.Value, tuple[int, ...]]:
    """The graph's placeholders, each with its shape."""
    tensors = ((value, value.const_value) for value in graph.initializers.values())
    return {value: tensor.shape.numpy() for value, tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def merge_tied(graph: ir.Graph, root: torch.nn.Module) -> None:
    """Read all names of one tensor from a single placeholder, so that it is stored once."""
    first: dict[object, ir.Value] = {}
    for value, shape in placeholders(graph).items():
        weight = bound_weight(root, str(value.name), False, shape)
        kept = first.setdefault((weight.data_ptr(), weight.shape, weight.stride(), weight.dtype), value)
        if kept is not value:
            value.replace_all_uses_with(kept)
            del graph.initializers[str(value.name)]


def lay_out_weights(graph: ir.Graph) -> None:
    """Store each matrix as its product reads it, so that the runtime need not make a transposed copy when it loads."""
    for weight, shape in placeholders(graph).items():
        readers = weight.consumers()
        swaps = [node for node in readers if _swaps_axes(node) and node.graph is graph]
        transposed = [node.outputs[0] for node in swaps]
        if len(shape) != 2 or not transposed:
            continue
        if len(transposed) == len(readers) and not any(value.is_graph_output() for value in transposed):
            weight.name, weight.shape = f"{weight.name}{TRANSPOSED}", ir.Shape(shape[::-1])
            make_placeholder(weight)
            ir.convenience.replace_all_uses_with(transposed, [weight] * len(transposed))
        else:
            for node, index in [use for value in transposed for use in value.uses()]:
                if (node.op_type, index) == ("MatMul", 1) and node.graph is graph:
                    _multiply_by_tied_weight(graph, node, weight, shape)
        unread = [node for node in swaps if not (node.outputs[0].uses() or node.outputs[0].is_graph_output())]
        graph.remove(unread, safe=True)


def _swaps_axes(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]


def _multiply_by_tied_weight(graph: ir.Graph, node: ir.Node, weight: ir.Value, shape: tuple[int, ...]) -> None:
    """Make a MatMul a Gemm, which reads a matrix transposed, so that a tied embedding table is stored once."""
    x, result, add = node.inputs[0], node.outputs[0].name, partial(computed, before=node)
    rows = add(f"{result}_rows", "Reshape", x, constant(graph, [-1, shape[1]]))
    product = add(f"{result}_product", "Gemm", rows, weight, transB=1)
    sizes = add(f"{result}_shape", "Shape", x)
    leading = add(f"{result}_leading", "Slice", sizes, constant(graph, [0]), constant(graph, [-1]))
    turn_into(node, "Reshape", product, add(f"{result}_target", "Concat", leading, constant(graph, shape[:1]), axis=0))
