"""An ONNX file, read and checked without loading its weights."""

import json
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxproof.core import wire
from onnxproof.core.errors import GraphError, OnnxproofError, first_line
from onnxproof.core.graph_names import DYNAMIC_AXES_KEY, RMS_NORM, TRACED_BOUNDS_KEY
from onnxproof.core.graph_walk import all_graphs, all_nodes
from onnxproof.core.json_files import LFS_POINTER
from onnxproof.core.values import stored_bits
from onnxproof.core.wire import StoredTensor
from onnxproof.graphs.functions import inlined
from onnxproof.graphs.program import Port
from onnxproof.runtimes.ort_format import load_ort

_LARGEST_READ = 4096
_MOST_DIGITS = 20

Item = TypeVar("Item")


@dataclass(frozen=True)
class GraphFile:
    """A checked ONNX file. `model` is its graph with its functions inlined, and without the data of `stored`."""

    path: Path
    model: onnx.ModelProto
    stored: dict[str, StoredTensor]
    data_files: tuple[Path, ...]

    @property
    def inputs(self) -> list[Port]:
        """The inputs, without the weights that old exporters list among them."""
        weights = {tensor.name for tensor in self.model.graph.initializer}
        return [_port(value) for value in self.model.graph.input if value.name not in weights]

    @property
    def outputs(self) -> list[Port]:
        return [_port(value) for value in self.model.graph.output]

    @property
    def types(self) -> dict[str, onnx.TypeProto]:
        """The declared type of each input and output."""
        return {value.name: value.type for value in (*self.model.graph.input, *self.model.graph.output)}

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.model.metadata_props}

    @property
    def is_ours(self) -> bool:
        """Whether onnxproof wrote it, and so promised its names and axes."""
        return DYNAMIC_AXES_KEY in self.metadata

    @property
    def asked_dynamic(self) -> list[str]:
        """The axes that onnxproof asked to be dynamic, if it made this graph."""
        return _recorded(self, DYNAMIC_AXES_KEY, str)

    @property
    def traced_bounds(self) -> list[int]:
        return _recorded(self, TRACED_BOUNDS_KEY, int)

    def invalidity(self) -> str | None:
        """Why the graph is invalid, where no runtime can say. Nothing is known of versions newer than the checker's."""
        known = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        is_newer = (entry.version > known.get(entry.domain, entry.version) for entry in self.model.opset_import)
        return (
            None
            if self.model.ir_version > onnx.IR_VERSION or any(is_newer)
            else self.checker_complaint(with_types=True)
        )

    def checker_complaint(self, *, with_types: bool = False) -> str | None:
        """What ONNX's checker holds against the graph, with the weights declared as inputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for graph in all_graphs(model.graph):
            declared = {value.name for value in graph.input}
            for tensor in graph.initializer:
                if tensor.name in self.stored and tensor.name not in declared:
                    graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            kept = [tensor for tensor in graph.initializer if tensor.name not in self.stored]
            del graph.initializer[:]
            graph.initializer.extend(kept)
        if norms := [node for node in all_nodes(model.graph) if (node.domain, node.op_type) == ("", RMS_NORM)]:
            model.opset_import.add(domain="runtime", version=1)  # in which the checker takes any operator
            for node in norms:
                node.domain = "runtime"
        try:
            onnx.checker.check_model(model, full_check=with_types)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
            return " ".join(str(error).split())[:300]
        return None


def read_graph(path: Path) -> GraphFile:
    """Read a graph. Raises GraphError if the file, or external data that it names, is unusable."""
    model, inline = _read_without_weights(path)
    if not all(isinstance(text, str) for text in _texts(model)):  # protobuf gives bytes for what is not UTF-8
        raise GraphError(f"{path} is damaged: a name in it is not text. Export or copy it again.")
    try:
        model = inlined(model)
    except (ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise GraphError(f"{path} has a function that is invalid ({first_line(error)}). Export it again.") from error
    stored, data_files = dict[str, StoredTensor](), []
    for tensor in all_tensors(model):
        if any(size < 0 for size in tensor.dims):
            raise GraphError(f"{path} gives its weight {tensor.name} a negative size. Export or copy it again.")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if not tensor.name:  # a Constant's need not have one
                tensor.name = f"constant {len(stored)}"
            stored[tensor.name] = _external(path, tensor)
            data_files.append(stored[tensor.name].path)
        elif tensor.name in inline:
            offset, length = inline[tensor.name]
            if length < _needed_bytes(path, tensor):
                raise GraphError(f"{path} holds too few bytes for its weight {tensor.name}. Export or copy it again.")
            stored[tensor.name] = StoredTensor(path, offset, tuple(tensor.dims), _dtype(path, tensor))
    graph = GraphFile(path, model, stored, tuple(dict.fromkeys(data_files)))
    _recorded(graph, DYNAMIC_AXES_KEY, str)
    _recorded(graph, TRACED_BOUNDS_KEY, int)
    return graph


def external_locations(path: Path) -> list[str]:
    """The data files that a graph names, relative to its folder, whether or not they are there."""
    model, _ = _read_without_weights(path)
    entries = (entry for tensor in all_tensors(model) for entry in tensor.external_data if entry.key == "location")
    return list(dict.fromkeys(entry.value for entry in entries if isinstance(entry.value, str)))


def _recorded(graph: GraphFile, key: str, kind: type[Item]) -> list[Item]:
    with suppress(ValueError, RecursionError):
        items = json.loads(graph.metadata.get(key, "[]"))
        if isinstance(items, list) and all(isinstance(item, kind) for item in items):
            return items
    raise GraphError(f"{graph.path} is damaged: its metadata {key} cannot be read. Export or copy it again.")


def _texts(model: onnx.ModelProto) -> Iterator[object]:
    yield from (tensor.name for tensor in all_tensors(model))
    for value in (*model.graph.input, *model.graph.output):
        yield value.name
        yield from (dimension.dim_param for dimension in value.type.tensor_type.shape.dim)
    for entry in (*model.metadata_props, *(entry for tensor in all_tensors(model) for entry in tensor.external_data)):
        yield from (entry.key, entry.value)


def _read_without_weights(path: Path) -> tuple[onnx.ModelProto, dict[str, tuple[int, int]]]:
    _refuse_placeholder(path)
    if wire.is_ort_format(path):
        return load_ort(path), {}
    model, inline = onnx.ModelProto(), {}
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for outer in wire.fields(data, 0, len(data)):
                if outer.number != wire.MODEL_GRAPH:
                    model.MergeFromString(data[outer.start : outer.end])
                    continue
                for inner in wire.fields(data, outer.body, outer.end):
                    if inner.number == wire.GRAPH_INITIALIZER and inner.end - inner.body > _LARGEST_READ:
                        inline.update(_read_tensor(data, inner, model.graph.initializer.add()))
                    else:
                        model.graph.MergeFromString(data[inner.start : inner.end])
    except (ValueError, DecodeError) as error:
        raise GraphError(
            f"{path} is cut short or is not an ONNX file ({first_line(error)}). Export or copy it again."
        ) from error
    if not model.graph.output or not model.opset_import:
        raise GraphError(f"{path} holds no complete ONNX graph. Export or copy it again.")
    return model, inline


def _read_tensor(data: mmap.mmap, whole: wire.Field, tensor: onnx.TensorProto) -> dict[str, tuple[int, int]]:
    raw = None
    for field in wire.fields(data, whole.body, whole.end):
        if field.number == wire.TENSOR_RAW_DATA:
            raw = field.body, field.end - field.body
        else:
            tensor.MergeFromString(data[field.start : field.end])
    return {tensor.name: raw} if raw else {}


def _refuse_placeholder(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise OnnxproofError(f"Cannot read {path}: {error.strerror}.") from error
    if start == LFS_POINTER:
        raise GraphError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that clone.")
    if not start:
        raise GraphError(f"{path} is empty. Export or copy it again.")


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor, since any of them can name external data."""
    in_functions = [attribute for function in model.functions for node in function.node for attribute in node.attribute]
    roots = [model.graph, *(attribute.g for attribute in in_functions if attribute.HasField("g"))]
    graphs = [graph for root in roots for graph in all_graphs(root)]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in (*in_functions, *(each for graph in graphs for node in graph.node for each in node.attribute)):
        yield from (attribute.t, *attribute.tensors)
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _external(graph: Path, tensor: onnx.TensorProto) -> StoredTensor:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = graph.parent / location
    if not location or "\0" in location or not _lies_inside(path, graph):
        raise GraphError(
            f"{graph} keeps weights in '{location}', which is outside its folder. "
            "Save the model again with its external data beside it."
        )
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise GraphError(f"{graph} keeps its weights in {location}, which is missing. Copy that file beside it.")
    _refuse_placeholder(path)
    needed = _needed_bytes(graph, tensor)
    offset, length = entries.get("offset", "0"), entries.get("length", str(needed))
    if not (_is_number(offset) and _is_number(length)) or 0 < int(length) < needed:
        raise GraphError(f"{graph} gives its weight {tensor.name} an impossible place in {location}. Export it again.")
    end, size = int(offset) + max(int(length), needed), path.stat().st_size
    if end > size:
        raise GraphError(f"{path} is cut short: it has {size} bytes, and {graph.name} needs {end}. Copy it again.")
    return StoredTensor(path, int(offset), tuple(tensor.dims), _dtype(graph, tensor))


def _lies_inside(path: Path, graph: Path) -> bool:
    """Whether a file is in the graph's folder or, as the Hub's cache links it, in its repository's `blobs`.

    A blob may itself be a link, into the store that all repositories of the cache share.
    """
    real = Path(os.path.realpath(path))  # Path.resolve raises on a loop of links
    if real.is_relative_to(graph.parent.resolve()):
        return True
    snapshots = [parent for parent in graph.parent.resolve().parents if parent.name == "snapshots"]
    return any(
        real.parent == folder.parent / "blobs" or real.parent.parent == folder.parent.parent / "blobs"
        for folder in snapshots
    )


def _dtype(graph: Path, tensor: onnx.TensorProto) -> np.dtype[np.generic]:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    except KeyError:
        raise GraphError(f"{graph} gives its weight {tensor.name} an unknown type. Export it again.") from None


def _needed_bytes(graph: Path, tensor: onnx.TensorProto) -> int:
    return -(-prod(tensor.dims) * stored_bits(_dtype(graph, tensor)) // 8)


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = (value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type).tensor_type
    known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if known else "object"
    return Port(value.name, dtype, tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return int(dimension.dim_value) if dimension.dim_value >= 0 else None
    name: str = dimension.dim_param
    return int(name) if _is_number(name) else name or None


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MOST_DIGITS
