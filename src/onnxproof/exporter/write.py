"""Writes a graph with its weights, one weight at a time."""

import os
from collections.abc import Callable
from math import prod
from pathlib import Path

import onnx

from onnxproof.core import wire
from onnxproof.core.case import Array
from onnxproof.core.graph_names import DATA_SUFFIX
from onnxproof.exporter.weightless import is_placeholder

BytesOf = Callable[[onnx.TensorProto], Array]

_LARGEST_FILE = (1 << 31) - (1 << 24)  # protobuf's limit, less room for the fields around the weights
_SMALLEST_EXTERNAL = 1024  # runtimes read shapes and axes from small tensors before they open the data file
_ALIGNMENT = 4096  # lets a runtime map a weight instead of reading it


def write_graph(weightless: onnx.ModelProto, bytes_of: BytesOf, path: Path) -> None:
    model = onnx.ModelProto()
    model.CopyFrom(weightless)
    weights = [tensor for tensor in model.graph.initializer if is_placeholder(tensor)]
    too_large = model.ByteSize() + sum(map(_size, weights)) > _LARGEST_FILE
    if too_large or os.environ.get("FORCE_ONNX_EXTERNAL_DATA") == "1":
        _write_with_external_data(model, weights, bytes_of, path)
    else:
        _write_as_one_file(model, bytes_of, path)


def _size(tensor: onnx.TensorProto) -> int:
    return int(prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _write_with_external_data(
    model: onnx.ModelProto, weights: list[onnx.TensorProto], bytes_of: BytesOf, path: Path
) -> None:
    location = path.name + DATA_SUFFIX
    with path.with_name(location).open("wb") as file:
        for tensor in weights:
            content = bytes_of(tensor)
            if content.nbytes < _SMALLEST_EXTERNAL:
                tensor.ClearField("data_location")
                tensor.raw_data = content.tobytes()
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            for key, value in (("location", location), ("offset", file.tell()), ("length", content.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            file.write(content.data)
    path.write_bytes(model.SerializeToString())


def _write_as_one_file(model: onnx.ModelProto, bytes_of: BytesOf, path: Path) -> None:
    """Every size is known beforehand, so the weights can follow the graph as its last fields."""
    initializers = model.graph.initializer
    weights: list[onnx.TensorProto] = []
    for index in reversed(range(len(initializers))):
        if is_placeholder(initializers[index]):
            tensor = initializers[index]
            weights.insert(0, onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
            del initializers[index]
    headers = []
    for tensor in weights:
        start = tensor.SerializeToString() + wire.header(wire.TENSOR_RAW_DATA, _size(tensor))
        headers.append(wire.header(wire.GRAPH_INITIALIZER, len(start) + _size(tensor)) + start)
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    total = len(graph) + sum(map(len, headers)) + sum(map(_size, weights))
    with path.open("wb") as file:
        file.write(model.SerializeToString() + wire.header(wire.MODEL_GRAPH, total) + graph)
        for tensor, header in zip(weights, headers, strict=True):
            file.write(header)
            file.write(bytes_of(tensor).data)
