"""What ONNX Runtime's fused attention operators say of a graph, and what they cannot be given."""

from collections.abc import Iterable, Iterator

import onnx

from onnxproof.core.graph_walk import all_graphs, all_nodes
from onnxproof.graphs.graph_file import GraphFile

_PAST_INPUTS, _COSINES_INPUT, _BIAS_INPUT = slice(3, 5), slice(7, 8), slice(10, 11)
_LENGTH_AXIS = 2


def has_grouped_attention(graph: GraphFile) -> bool:
    """GroupQueryAttention refuses several tokens on a filled cache, unless there is one row."""
    return any(_grouped(graph))


def attends_to_left_padding(graph: GraphFile) -> bool:
    """Without a bias, GroupQueryAttention knows only the length of each row, and takes its padding to be at the end."""
    return any(not any(node.input[_BIAS_INPUT]) for node in _grouped(graph))


def has_rotary_table(graph: GraphFile) -> bool:
    """Whether an operator looks positions up in a table of angles, which must end somewhere."""
    rotary = (node for node in all_nodes(graph.model.graph) if node.op_type == "RotaryEmbedding")
    tables = [node.input[1 + bool(node.domain)] for node in rotary if any(node.input[3:])]
    tables += [name for node in _grouped(graph) if _number(node, "do_rotary") for name in node.input[_COSINES_INPUT]]
    return not _computed_from_positions(graph).issuperset(tables)


def _computed_from_positions(graph: GraphFile) -> set[str]:
    """The cosines and sines that a call works out, and all that is made of them."""
    varying, angles = {port.name for port in graph.inputs}, set[str]()
    for node in graph.model.graph.node:
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
            if node.op_type in ("Cos", "Sin") or not angles.isdisjoint(node.input[:1]):
                angles.update(node.output)
    return angles


def can_share_cache(graph: GraphFile) -> bool:
    """Whether keys and values may lie in one long buffer: only GroupQueryAttention reads them, or even their length."""
    return _cache_readers(graph) == {"GroupQueryAttention"}


def copies_cache(graph: GraphFile) -> bool:
    return not _cache_readers(graph).isdisjoint({"Concat", "Attention", "MultiHeadAttention"})


def _cache_readers(graph: GraphFile) -> set[str]:
    """The operators that read keys and values or their length, as they come in or go out."""
    cache, readers = {name for name in graph.types if name.endswith((".key", ".value"))}, set()
    for node in (node for node in all_nodes(graph.model.graph) if not cache.isdisjoint(node.input)):
        if node.op_type == "Identity":
            cache.update(node.output)
        elif not (node.op_type == "Shape" and 0 < _number(node, "end") <= _LENGTH_AXIS):
            readers.add(node.op_type)
    return readers


def fused_windows(graphs: Iterable[GraphFile]) -> set[int]:
    sizes = (_number(node, "local_window_size") for graph in graphs for node in _grouped(graph))
    return {size for size in sizes if size > 1}


def rolling_windows(graph: GraphFile) -> dict[str, int]:
    """The length of each cache input that holds only a window, from which the operator drops the oldest rows."""
    rolling = (node for node in _grouped(graph) if _number(node, "sliding_window_cache"))
    return {name: max(_number(node, "local_window_size"), 0) for node in rolling for name in node.input[_PAST_INPUTS]}


def head_sizes(graph: GraphFile) -> dict[str, int]:
    """The last axis of each cache input that GroupQueryAttention reads, as far as the width of its result is known."""
    if not has_grouped_attention(graph):
        return {}
    graphs = list(all_graphs(graph.model.graph))
    declared = ((value.name, value.type.tensor_type.shape.dim) for each in graphs for value in each.value_info)
    widths = {name: dims[-1].dim_value for name, dims in declared if dims}
    rows = {tensor.name: tensor.dims[0] for each in graphs for tensor in each.initializer if tensor.dims}
    for node in all_nodes(graph.model.graph):
        if node.op_type.startswith("MatMul") and node.input[1:] and not widths.get(node.input[0]):
            widths[node.input[0]] = _number(node, "K") or rows.get(node.input[1], 0)
    return {
        name: width // heads
        for node in _grouped(graph)
        if (heads := _number(node, "num_heads")) > 0 and (width := widths.get(node.output[0], 0)) > 0
        for name in node.input[_PAST_INPUTS]
    }


def _grouped(graph: GraphFile) -> Iterator[onnx.NodeProto]:
    return (node for node in all_nodes(graph.model.graph) if node.op_type == "GroupQueryAttention" and node.output)


def _number(node: onnx.NodeProto, name: str) -> int:
    return next((each.i for each in node.attribute if each.name == name), 0)
