"""Lays a weightless graph out as files: bytes, with a gap for each weight. Every size is known beforehand."""

import os
from math import prod

import onnx

from onnxproof.core import wire
from onnxproof.core.graph_names import DATA_SUFFIX
from onnxproof.exporters.torch.weightless import is_placeholder, source_of
from onnxproof.exporters.traced import Gap, Piece

_ALIGNMENT = 4096  # lets a runtime map a weight instead of reading it


def lay_out(weightless: onnx.ModelProto, name: str) -> dict[str, list[Piece]]:
    """The pieces of the graph's file, and of its data file if it needs one."""
    model = onnx.ModelProto()
    model.CopyFrom(weightless)
    weights = [tensor for tensor in model.graph.initializer if is_placeholder(tensor)]
    too_large = model.ByteSize() + sum(len(_gap(tensor)) for tensor in weights) > wire.LARGEST_FILE
    files = {}
    if too_large or os.environ.get("FORCE_ONNX_EXTERNAL_DATA") == "1":
        files[name + DATA_SUFFIX] = _data_file(weights, name + DATA_SUFFIX)
    return files | {name: _graph_file(model)}


def _gap(tensor: onnx.TensorProto) -> Gap:
    size = prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return Gap(*source_of(tensor), tuple(tensor.dims), size)


def _data_file(weights: list[onnx.TensorProto], location: str) -> list[Piece]:
    """Notes in each large weight where it lies."""
    pieces: list[Piece] = []
    end = 0
    for tensor in weights:
        if len(gap := _gap(tensor)) >= wire.SMALLEST_EXTERNAL:
            padding = bytes(-end % _ALIGNMENT)
            for key, value in (("location", location), ("offset", end + len(padding)), ("length", len(gap))):
                tensor.external_data.add(key=key, value=str(value))
            pieces += [padding, gap]
            end += len(padding) + len(gap)
    return pieces


def _graph_file(model: onnx.ModelProto) -> list[Piece]:
    """The weights that are in no data file follow the graph, as its last fields."""
    initializers = model.graph.initializer
    weights: list[Piece] = []
    for index in reversed(range(len(initializers))):
        if is_placeholder(tensor := initializers[index]) and not tensor.external_data:
            gap, bare = _gap(tensor), onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            start = bare.SerializeToString() + wire.header(wire.TENSOR_RAW_DATA, len(gap))
            weights[:0] = [wire.header(wire.GRAPH_INITIALIZER, len(start) + len(gap)) + start, gap]
            del initializers[index]
    graph = [model.graph.SerializeToString(), *weights]
    model.ClearField("graph")
    return [model.SerializeToString() + wire.header(wire.MODEL_GRAPH, sum(map(len, graph))), *graph]
