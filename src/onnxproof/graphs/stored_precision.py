"""Reads a graph's precision from how its weights are stored. Names and metadata can claim anything."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import onnx
from onnx import TensorProto

from onnxproof.core.graph_walk import all_graphs, names_read, subgraphs
from onnxproof.core.precision import Precision
from onnxproof.graphs.graph_file import GraphFile

_COARSEST_FIRST: tuple[Precision, ...] = ("q4", "int8", "bf16", "fp16", "fp32")
_BY_TYPE: dict[int, Precision] = {
    TensorProto.DOUBLE: "fp32",
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
    TensorProto.INT4: "q4",
    TensorProto.UINT4: "q4",
}
# Parts of the names of the operators that multiply by a weight, such as QLinearConv and DynamicQuantizeMatMul.
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU", "RNN", "Einsum", "MoE")
_PASSING_ON = ("Cast", "DequantizeLinear", "Identity", "Reshape", "Transpose")
_PACKED = ("MatMulNBits", "MatMulBnb4")


@dataclass(frozen=True)
class StoredPrecision:
    """`share` of the weights are stored in `precision`, or more coarsely."""

    precision: Precision
    share: float


def stored_precision(graphs: Sequence[GraphFile]) -> StoredPrecision:
    """That of most of the weights that the graphs multiply by.

    Lookup tables do not count: they can outweigh all layers, and quantisers often leave them alone.
    """
    counts: Counter[Precision] = Counter()
    for graph in graphs:
        for precision, size in _weights(graph.model.graph).values():
            counts[precision] += size
    coarser = 0
    for precision in _COARSEST_FIRST:
        coarser += counts[precision]
        if 2 * coarser > counts.total():
            return StoredPrecision(precision, coarser / counts.total())
    return StoredPrecision("fp32", 1.0)


def _weights(root: onnx.GraphProto) -> dict[str, tuple[Precision, int]]:
    tensors = {tensor.name: tensor for graph in all_graphs(root) for tensor in graph.initializer}
    nodes = list(_live_nodes(root))
    tensors |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant" and node.attribute}
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in _PASSING_ON and node.input}
    found: dict[str, tuple[Precision, int]] = {}
    for node in (node for node in nodes if any(part in node.op_type for part in _PRODUCTS)):
        operands = [tensors[name] for each in node.input if (name := _origin(each, sources)) in tensors]
        if not operands:
            continue
        weight = max(operands, key=lambda tensor: prod(tensor.dims))  # the others are biases and scales
        if node.op_type in _PACKED:
            bits = max(next((each.i for each in node.attribute if each.name == "bits"), 4), 1)
            found[weight.name or node.output[0]] = "q4" if bits < 8 else "int8", prod(weight.dims) * 8 // bits
        elif weight.data_type in _BY_TYPE:
            found[weight.name or node.output[0]] = _BY_TYPE[weight.data_type], prod(weight.dims)
    return found


def _origin(name: str, sources: dict[str, str]) -> str:
    seen = set()  # a damaged graph may have a cycle
    while name in sources and name not in seen:
        seen.add(name)
        name = sources[name]
    return name


def _live_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Those that an output depends on, in whatever order the file has them."""
    makers = {name: node for node in graph.node for name in node.output}
    wanted = [value.name for value in graph.output]
    while wanted:
        if node := makers.get(wanted.pop()):
            for name in node.output:
                makers.pop(name, None)
            wanted += names_read(node)
            yield node
            for inner in subgraphs(node):
                yield from _live_nodes(inner)
