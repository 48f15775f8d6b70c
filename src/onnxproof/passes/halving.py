"""Converts a graph to float16 or bfloat16, but for the nodes that need float32. Inputs and outputs stay float32."""

from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from onnxproof.core.graph_names import STATE_OPERATORS
from onnxproof.core.graph_walk import all_graphs, all_nodes, names_read
from onnxproof.graphs.recording import SAFE_IN_FLOAT16

_WITH_STATE = ("Scan", *STATE_OPERATORS, "GroupQueryAttention", "Attention")
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)


def in_float16(model: onnx.ModelProto, peaks: Mapping[str, float]) -> onnx.ModelProto:
    """The model in float16. `peaks` holds the largest magnitude that each value reached on the cases."""
    _name_nodes(model.graph)
    return _converted(model, {*_needing_precision(model.graph), *_out_of_range(model.graph, peaks)})


def in_bfloat16(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model in bfloat16. ONNX Runtime's float16 converter places the casts; types and constants are replaced."""
    _name_nodes(model.graph)
    exact = {name: numpy_helper.to_array(tensor) for name, tensor in _constants(model.graph)}
    model = _converted(model, set(_needing_precision(model.graph)))
    largest = (2 - 2.0**-7) * 2.0**127  # of bfloat16, in which the lowest float32 would round to infinity
    for name, tensor in _constants(model.graph):
        if tensor.data_type == TensorProto.FLOAT16:
            values = exact[name] if name in exact else numpy_helper.to_array(tensor).astype(np.float32)
            rounded = np.where(np.isinf(values), values, values.clip(-largest, largest)).astype(ml_dtypes.bfloat16)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    for graph in all_graphs(model.graph):
        for kind in (value.type.tensor_type for value in (*graph.input, *graph.output, *graph.value_info)):
            if kind.elem_type == TensorProto.FLOAT16:
                kind.elem_type = TensorProto.BFLOAT16
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.BFLOAT16
    return model


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Give every node a name of its own, since the converter knows them by name."""
    seen = {""}
    for index, node in enumerate(all_nodes(graph)):
        if node.name in seen:
            node.name = f"{node.name or node.op_type}_{index}_unique"
        seen.add(node.name)


def _constants(root: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    for graph in all_graphs(root):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            yield from ((node.output[0], each.t) for each in node.attribute if each.HasField("t"))


def _needing_precision(graph: onnx.GraphProto) -> Iterator[str]:
    """The nodes of masks, positions, sizes and angles. They cost next to nothing, and float16 counts only to 2048."""
    matrices = {tensor.name for tensor in graph.initializer if sum(size > 1 for size in tensor.dims) > 1}
    floats = {value.name for value in graph.input if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    activations, weighted = _computed_from(graph, matrices | floats), _computed_from(graph, matrices)
    angles: set[str] = set()  # as of a denoiser's timestep, which is a float input of up to 1000
    for node in reversed(graph.node):
        read = names_read(node)
        if weighted.isdisjoint(read) and (node.op_type in ("Sin", "Cos") or not angles.isdisjoint(node.output)):
            angles |= read
            yield node.name
        elif activations.isdisjoint(read):
            yield node.name


def _computed_from(graph: onnx.GraphProto, sources: set[str]) -> set[str]:
    """The `sources`, and all values that depend on more of them than their shapes."""
    found = set(sources)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(names_read(node)):
            found.update(node.output)
    return found


def _out_of_range(graph: onnx.GraphProto, measured: Mapping[str, float]) -> Iterator[str]:
    """The nodes that make or read a value that could overflow, or that would vanish, as an epsilon does."""
    peaks = dict(measured)
    for name, tensor in _constants(graph):
        if tensor.data_type == TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor)
            peaks[name] = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    floats = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    for node in graph.node:
        read = [peaks[name] for name in node.input if name in peaks]
        for name in floats.intersection(node.output):  # what is computed from constants alone was not measured
            peaks.setdefault(name, max(read, default=0.0))
        touched = [*read, *(peaks[name] for name in node.output if name in peaks)]
        if any(0 < peak < _SMALLEST_NORMAL or peak > SAFE_IN_FLOAT16 for peak in touched):
            yield node.name


def _converted(model: onnx.ModelProto, kept: set[str]) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    own = {node.name for node in model.graph.node}
    # A recurrence would round its state at every token, and no range inside it was measured.
    # Fused attention would have its whole cache cast at every step, and could not write into a shared one.
    kept = kept | {node.name for node in model.graph.node if node.op_type in _WITH_STATE}
    result: onnx.ModelProto = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=sorted(kept)
    )
    _bypass_round_trips(result.graph, own)
    OnnxModel.graph_topological_sort(result.graph)
    return result


def _bypass_round_trips(graph: onnx.GraphProto, own: set[str]) -> None:
    """Remove the converter's casts down and up again between two float32 nodes, which would overflow after all."""
    casts = [node for node in graph.node if node.op_type == "Cast" and node.name not in own]
    narrowed = {node.output[0]: node.input[0] for node in casts if node.attribute[0].i == TensorProto.FLOAT16}
    for node in casts:
        if node.attribute[0].i == TensorProto.FLOAT and node.input[0] in narrowed:
            node.op_type, node.input[0] = "Identity", narrowed[node.input[0]]
            del node.attribute[:]
    read = {name for node in graph.node for name in names_read(node)} | {value.name for value in graph.output}
    unread = narrowed.keys() - read
    for index in reversed(range(len(graph.node))):
        if graph.node[index].output[0] in unread:
            del graph.node[index]
