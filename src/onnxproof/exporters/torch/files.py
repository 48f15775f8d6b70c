"""Lays weightless graphs out as files: bytes, with a gap for each weight. Every size is known beforehand.

This runs in the parent process, on the cached route too, so it does without onnx_ir, which is slow to import.
"""

import os
from math import prod

import onnx

from onnxproof.core import graph_names as names
from onnxproof.core import wire
from onnxproof.exporters.recipe import TRANSPOSED, Gap, Piece, Traced, TracedPart

_ALIGNMENT = 4096  # lets a runtime map a weight instead of reading it
_FILES = {
    "model": (names.MODEL_FILE,),
    "encoder": (names.ENCODER_FILE,),
    "decoder": (names.DECODER_FILE, names.DECODER_WITH_PAST_FILE, names.MERGED_DECODER_FILE),
}


def files_of(traced: Traced, part: TracedPart) -> dict[str, list[Piece]]:
    """By name, the pieces of each graph's file, and of its data file if it needs one."""
    files = {}
    for name, graph in zip(_FILES[part], traced.graphs, strict=False):
        model = onnx.load_from_string(graph)
        weights = [tensor for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL]
        for tensor in weights:
            tensor.ClearField("external_data")
        too_large = len(graph) + sum(len(_gap(tensor)) for tensor in weights) > wire.LARGEST_FILE
        if too_large or os.environ.get("FORCE_ONNX_EXTERNAL_DATA") == "1":
            files[name + names.DATA_SUFFIX] = _data_file(weights, name + names.DATA_SUFFIX)
        files[name] = _graph_file(model)
    return files


def _gap(tensor: onnx.TensorProto) -> Gap:
    size = prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return Gap(tensor.name.removesuffix(TRANSPOSED), tensor.name.endswith(TRANSPOSED), tuple(tensor.dims), size)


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
        if (tensor := initializers[index]).data_location == tensor.EXTERNAL and not tensor.external_data:
            gap, bare = _gap(tensor), onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            start = bare.SerializeToString() + wire.header(wire.TENSOR_RAW_DATA, len(gap))
            weights[:0] = [wire.header(wire.GRAPH_INITIALIZER, len(start) + len(gap)) + start, gap]
            del initializers[index]
    graph = [model.graph.SerializeToString(), *weights]
    model.ClearField("graph")
    return [model.SerializeToString() + wire.header(wire.MODEL_GRAPH, sum(map(len, graph))), *graph]
