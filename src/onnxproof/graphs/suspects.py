"""What a graph singles out. A fault at one size or one token id has to compare something with that number."""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np
import onnx

from onnxproof.core.case import Array
from onnxproof.core.graph_walk import all_graphs, all_nodes
from onnxproof.core.wire import StoredTensor
from onnxproof.graphs.graph_file import GraphFile

_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Min", "Max", "Clip", "Mod"}
_HANDING_ON = {"Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"}
_LARGEST = 1 << 24
_MOST_ELEMENTS = 8


def compared_numbers(graphs: Iterable[GraphFile]) -> set[int]:
    """Whole numbers that a node compares with, and bounds that the tracer assumed and the graph does not check."""
    numbers: set[int] = set()
    for graph in graphs:
        numbers.update(graph.traced_bounds)
        constants = _small_constants(graph)
        for node in all_nodes(graph.model.graph):
            if node.op_type in _COMPARING:
                numbers.update(number for name in node.input if name in constants for number in _whole(constants[name]))
    return {number for number in numbers if 2 <= number < _LARGEST}


def lookup_tables(graphs: Iterable[GraphFile]) -> list[StoredTensor]:
    """The float32 matrices from which a Gather picks rows."""
    tables = [
        graph.stored[node.input[0]]
        for graph in graphs
        for node in all_nodes(graph.model.graph)
        if node.op_type == "Gather" and node.input and node.input[0] in graph.stored
    ]
    return [table for table in dict.fromkeys(tables) if len(table.shape) == 2 and table.dtype == np.float32]


def active_dropouts(graph: GraphFile) -> list[str]:
    """The results of Dropout nodes in training mode. ONNX Runtime's optimiser removes those, so no run shows them."""
    constants, found = _small_constants(graph), []
    for node in all_nodes(graph.model.graph):
        if node.op_type == "Dropout" and len(node.input) == 3:
            settings = [name for name in node.input[1:] if name]  # a ratio that is left out is 0.5
            if node.input[2] and all(name in constants and constants[name].any() for name in settings):
                found += node.output[:1]
    return found


def _small_constants(graph: GraphFile) -> dict[str, Array]:
    constants = dict(_small_initializers(graph))
    for node in all_nodes(graph.model.graph):
        if node.op_type == "Constant" and node.attribute and node.output:
            constants.update(_small_constant(node))
        elif node.op_type in _HANDING_ON and node.input and node.output and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def _small_initializers(graph: GraphFile) -> Iterator[tuple[str, Array]]:
    for tensor in (tensor for each in all_graphs(graph.model.graph) for tensor in each.initializer):
        if prod(tensor.dims) <= _MOST_ELEMENTS:
            stored = graph.stored.get(tensor.name)
            yield from (
                [(tensor.name, stored.mapped())] if stored and all(stored.shape) else _decoded(tensor.name, tensor)
            )


def _small_constant(node: onnx.NodeProto) -> Iterator[tuple[str, Array]]:
    attribute = node.attribute[0]
    if attribute.HasField("t"):
        if prod(attribute.t.dims) <= _MOST_ELEMENTS:
            yield from _decoded(node.output[0], attribute.t)
    else:
        yield node.output[0], np.array([*attribute.ints, *attribute.floats] or [attribute.i or attribute.f])


def _decoded(name: str, tensor: onnx.TensorProto) -> Iterator[tuple[str, Array]]:
    """Nothing for a malformed tensor, which the runtime will refuse."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        try:
            yield name, onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):
            return


def _whole(values: Array) -> list[int]:
    if values.dtype.kind not in "iuf":
        return []
    flat = values.ravel()[:_MOST_ELEMENTS].astype(np.float64)
    # Thresholds are often written halfway between two sizes.
    return [int(abs(value)) for value in flat if abs(value) < _LARGEST and (2 * value).is_integer()]
