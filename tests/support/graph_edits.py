"""Tools for planting faults in an exported graph."""

from contextlib import contextmanager

import onnx
from onnx import parser


@contextmanager
def edited(path):
    """The model at `path`, saved again when the block ends."""
    model = onnx.load(path)
    yield model
    onnx.save(model, path)


def nodes(text):
    """Nodes from ONNX's text syntax, one to a line."""
    return [parser.parse_node(line) for line in text.strip().splitlines()]


def rename_uses(graph, renamed):
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]


def rename_results(graph, renamed):
    rename_uses(graph, renamed)
    for node in graph.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]


def prepend(graph, new_nodes):
    for node in reversed(new_nodes):
        graph.node.insert(0, node)


def rewrite_output(model, name, text):
    """`text` computes `wrong` from `right`, and `wrong` becomes the output `name`."""
    rename_results(model.graph, {name: "right"})
    model.graph.node.extend(nodes(f"{text.strip()}\n{name} = Identity(wrong)"))
    next(value for value in model.graph.output if value.name == name).type.tensor_type.ClearField("shape")


def rewrite_input(model, name, text):
    """`text` computes `wrong`, which the graph then reads in place of the input `name`."""
    rename_uses(model.graph, {name: "wrong"})
    prepend(model.graph, nodes(text))


def change_weight(model, shape, change):
    """Calls `change` on a writable copy of the first float weight of that shape."""
    tensor = next(t for t in model.graph.initializer if tuple(t.dims) == shape and t.data_type == t.FLOAT)
    values = onnx.numpy_helper.to_array(tensor).copy()
    change(values)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
