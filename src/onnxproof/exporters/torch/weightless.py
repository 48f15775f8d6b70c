"""Graphs without their weights. Each weight is a placeholder: an initializer with a shape, a source and no data."""

from collections import Counter

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node

from onnxproof.core.graph_walk import names_read

_TRANSPOSED = "_transposed"


def placeholder(value: onnx.ValueInfoProto) -> onnx.TensorProto:
    kind = value.type.tensor_type
    dims = [dimension.dim_value for dimension in kind.shape.dim]
    return onnx.TensorProto(
        name=value.name, data_type=kind.elem_type, dims=dims, data_location=onnx.TensorProto.EXTERNAL
    )


def is_placeholder(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def source_of(tensor: onnx.TensorProto) -> tuple[str, bool]:
    """The name of the original's weight, and whether the graph wants it transposed."""
    return tensor.name.removesuffix(_TRANSPOSED), tensor.name.endswith(_TRANSPOSED)


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    holder = onnx.GraphProto(node=nodes)  # a copy, since some of the nodes belong to the list that is cleared
    graph.ClearField("node")
    graph.node.extend(holder.node)


def rename_reads(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    for node in graph.node:
        for index, name in enumerate(node.input):
            node.input[index] = new_names.get(name, name)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename_reads(attribute.g, new_names)


def prune(graph: onnx.GraphProto) -> None:
    """Remove the nodes, weights and inputs that no output needs."""
    needed = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed |= names_read(graph.node[index])
    for entries in (graph.initializer, graph.input):
        for index in reversed(range(len(entries))):
            if entries[index].name not in needed:
                del entries[index]


def lay_out_weights(graph: onnx.GraphProto) -> None:
    """Store each matrix as its product reads it, so that the runtime need not make a transposed copy when it loads."""
    weights = {tensor.name: tensor for tensor in graph.initializer if is_placeholder(tensor) and len(tensor.dims) == 2}
    transposes = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Transpose" and node.input[0] in weights and _permutation(node) == [1, 0]
    }
    reads = Counter(name for node in graph.node for name in names_read(node))
    reads.subtract(transposes.values())
    alone = {value: name + _TRANSPOSED for value, name in transposes.items() if not reads[name]}
    for name in dict.fromkeys(transposes[value] for value in alone):
        weights[name].dims[:] = weights[name].dims[::-1]
        weights[name].name += _TRANSPOSED
    nodes = []
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in transposes and node.input[1] not in alone:
            nodes += _product_with_tied_weight(graph, node, weights[transposes[node.input[1]]])
        elif node.output[0] not in alone:
            nodes.append(node)
    replace_nodes(graph, nodes)
    rename_reads(graph, alone)
    prune(graph)


def _permutation(node: onnx.NodeProto) -> list[int]:
    return list(get_attribute_value(node.attribute[0])) if node.attribute else [1, 0]


def _product_with_tied_weight(
    graph: onnx.GraphProto, node: onnx.NodeProto, weight: onnx.TensorProto
) -> list[onnx.NodeProto]:
    """An embedding table that is also the output layer is stored once. Only Gemm reads a matrix transposed."""
    x, result = node.input[0], node.output[0]

    def constant(label: str, *values: int) -> str:
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.int64), f"{result}_{label}"))
        return f"{result}_{label}"

    rows, product, shape, leading, target = (
        f"{result}_{part}" for part in ("rows", "product", "shape", "leading", "target")
    )
    return [
        make_node("Reshape", [x, constant("flat", -1, weight.dims[1])], [rows], node.name),
        make_node("Gemm", [rows, weight.name], [product], node.name, transB=1),
        make_node("Shape", [x], [shape], node.name),
        make_node("Slice", [shape, constant("start", 0), constant("end", -1)], [leading], node.name),
        make_node("Concat", [leading, constant("width", weight.dims[0])], [target], node.name, axis=0),
        make_node("Reshape", [product, target], [result], node.name),
    ]
