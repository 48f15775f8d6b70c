"""Small edits of an `ir.Graph`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass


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
