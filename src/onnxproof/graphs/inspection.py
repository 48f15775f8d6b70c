"""What a graph shows without being run: the numbers that it singles out, its dropouts, and its weights' precision."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx
from onnx import TensorProto

from onnxproof.core.case import Array
from onnxproof.core.graph_walk import all_graphs, all_nodes, names_read, subgraphs
from onnxproof.core.options import Precision
from onnxproof.core.values import stored_bits
from onnxproof.core.wire import StoredTensor
from onnxproof.graphs.graph_file import GraphFile

_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Min", "Max", "Clip", "Mod"}
_HANDING_ON = {"Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"}
_LARGEST = 1 << 24
_MOST_ELEMENTS = 8
FIRST_IR_WITH_DEFAULTS = 4
_COARSEST_FIRST: tuple[Precision, ...] = ("q4", "int8", "bf16", "fp16", "fp32")
_BY_TYPE: dict[int, Precision] = {
    TensorProto.DOUBLE: "fp32",
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
}
_NAMED_BY_PRECISION = {*_BY_TYPE, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4}
# Short integers are quantised, and so is a float of a byte or less.
_BY_TYPE |= {TensorProto.INT16: "int8", TensorProto.UINT16: "int8"}
_BY_TYPE |= {
    kind: "int8" if bits == 8 else "q4"
    for kind in onnx.helper.get_all_tensor_dtypes()
    if kind != TensorProto.BOOL and (bits := stored_bits(onnx.helper.tensor_dtype_to_np_dtype(kind))) <= 8
}
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# Parts of the names of the operators that multiply by a weight, such as QLinearConv and DynamicQuantizeMatMul.
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "LSTM", "GRU", "RNN", "Einsum", "MoE")
_PASSING_ON = ("Cast", "DequantizeLinear", "Identity", "Reshape", "Transpose")
_SCALING = ("Sub", "Mul")  # as in a dequantisation that is written out
_PACKED = ("MatMulNBits", "MatMulBnb4")


def compared_numbers(graphs: Iterable[GraphFile]) -> set[int]:
    """The numbers that nodes compare with, as a fault at one size or id must, and the tracer's unchecked bounds."""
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
    tables = []
    for graph in graphs:
        read = (node.input[0] for node in all_nodes(graph.model.graph) if node.op_type == "Gather" and node.input)
        tables += [graph.stored[name] for name in read if name in graph.stored]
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


def random_nodes(graph: GraphFile) -> list[str]:
    """The nodes that draw random numbers, each by its operator and its name or result."""
    nodes = (node for node in all_nodes(graph.model.graph) if node.op_type in _RANDOM and node.output)
    named = [f"{node.op_type} at {node.name or node.output[0]}" for node in nodes]
    return [*named, *(f"Dropout at {name}" for name in active_dropouts(graph))]


def default_inputs(graph: GraphFile) -> list[str]:
    """The inputs that a caller may give in place of a stored value, without those that are only weights.

    Some exporters list every weight as an input. In their graphs only a single number can be a setting.
    """
    listed = {value.name for value in graph.model.graph.input}
    if graph.model.ir_version < FIRST_IR_WITH_DEFAULTS:
        return []
    sizes = {tensor.name: prod(tensor.dims) for tensor in graph.model.graph.initializer if tensor.name in listed}
    lists_weights = bool(sizes) and not listed.isdisjoint(_weights(graph.model.graph))
    return [name for name, size in sizes.items() if size == 1 or not lists_weights]


def _small_constants(graph: GraphFile) -> dict[str, Array]:
    constants = {}
    for tensor in (tensor for each in all_graphs(graph.model.graph) for tensor in each.initializer):
        stored = graph.stored.get(tensor.name)
        if stored and 0 < prod(stored.shape) <= _MOST_ELEMENTS:
            constants[tensor.name] = stored.mapped()
        else:
            constants.update(_if_small(tensor.name, tensor))
    for node in all_nodes(graph.model.graph):
        if node.op_type == "Constant" and node.attribute and node.output:
            constants.update(_small_constant(node))
        elif node.op_type in _HANDING_ON and node.input and node.output and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def _small_constant(node: onnx.NodeProto) -> dict[str, Array]:
    attribute = node.attribute[0]
    if attribute.HasField("t"):
        return _if_small(node.output[0], attribute.t)
    return {node.output[0]: np.array([*attribute.ints, *attribute.floats] or [attribute.i or attribute.f])}


def _if_small(name: str, tensor: TensorProto) -> dict[str, Array]:
    """A small tensor's values, under `name`. Nothing for a malformed one, which the runtime will refuse."""
    if prod(tensor.dims) <= _MOST_ELEMENTS and tensor.data_location != TensorProto.EXTERNAL:
        with suppress(ValueError, TypeError, KeyError):
            return {name: onnx.numpy_helper.to_array(tensor)}
    return {}


def _whole(values: Array) -> list[int]:
    if values.dtype.kind not in "iuf":
        return []
    flat = values.ravel()[:_MOST_ELEMENTS].astype(np.float64)
    # Thresholds are often written halfway between two sizes.
    return [int(abs(value)) for value in flat if abs(value) < _LARGEST and (2 * value).is_integer()]


@dataclass(frozen=True)
class StoredPrecision:
    """`share` of the weights are stored in `precision`, or more coarsely. `stored_as` is the type, such as a float8."""

    precision: Precision
    share: float
    stored_as: str = "fp32"


def stored_precision(graphs: Sequence[GraphFile]) -> StoredPrecision:
    """The precision of most of the weights that the graphs multiply by. Names and metadata can claim anything.

    Lookup tables do not count: they can outweigh all layers, and quantisers often leave them alone.
    """
    counts: Counter[Precision] = Counter()
    types: Counter[tuple[Precision, str]] = Counter()
    for graph in graphs:
        for precision, size, kind in _weights(graph.model.graph).values():
            counts[precision] += size
            types[precision, precision if kind in _NAMED_BY_PRECISION else TensorProto.DataType.Name(kind).lower()] += (
                size
            )
    coarser = 0
    for precision in _COARSEST_FIRST:
        coarser += counts[precision]
        if 2 * coarser > counts.total():
            name = next(name for (each, name), _ in types.most_common() if each == precision)
            return StoredPrecision(precision, coarser / counts.total(), name)
    return StoredPrecision("fp32", 1.0)


def _weights(root: onnx.GraphProto) -> dict[str, tuple[Precision, int, int]]:
    """The precision, size and ONNX type of each weight that is multiplied by."""
    tensors = {tensor.name: tensor for graph in all_graphs(root) for tensor in graph.initializer}
    nodes = list(_live_nodes(root))
    tensors |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant" and node.attribute}
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in _PASSING_ON and node.input}
    by_constants = (
        node for node in nodes if node.op_type in _SCALING and not tensors.keys().isdisjoint(node.input[1:])
    )
    sources |= {node.output[0]: node.input[0] for node in by_constants}
    found: dict[str, tuple[Precision, int, int]] = {}
    for node in (node for node in nodes if any(part in node.op_type for part in _PRODUCTS)):
        operands = [tensors[name] for each in node.input if (name := _origin(each, sources)) in tensors]
        if not operands:
            continue
        weight = max(operands, key=lambda tensor: prod(tensor.dims))  # the others are biases and scales
        if node.op_type in _PACKED:
            bits = max(next((each.i for each in node.attribute if each.name == "bits"), 4), 1)
            size = prod(weight.dims) * 8 // bits
            found[weight.name or node.output[0]] = "q4" if bits < 8 else "int8", size, weight.data_type
        elif weight.data_type in _BY_TYPE:
            found[weight.name or node.output[0]] = _BY_TYPE[weight.data_type], prod(weight.dims), weight.data_type
    return found


def _origin(name: str, sources: dict[str, str]) -> str:
    seen = set()  # a damaged graph may have a cycle
    while name in sources and name not in seen:
        seen.add(name)
        name = sources[name]
    return name


def _live_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes that an output depends on, in whatever order the file has them."""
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
