"""A graph's float form: its weights, and the float operators that its quantised ones stand for."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from onnxproof.core.graph_walk import all_graphs, names_read
from onnxproof.core.values import stored_bits
from onnxproof.core.wire import SMALLEST_EXTERNAL, StoredTensor
from onnxproof.graphs.graph_file import GraphFile, all_tensors
from onnxproof.graphs.weights import GraphWeight

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


@dataclass
class FloatForm:
    """`obstacles` are the operators that have no float form, and `unread` the sizes of the weights that they keep.

    `edits` go by a graph's number and a node's first output.
    """

    file: GraphFile
    weights: dict[str, GraphWeight] = field(default_factory=dict)
    obstacles: set[str] = field(default_factory=set)
    unread: dict[str, int] = field(default_factory=dict)
    edits: dict[tuple[int, str], list[NodeProto]] = field(default_factory=dict)

    def write(self, path: Path, restored: Mapping[str, StoredTensor]) -> None:
        """Write the float graph. `restored` has each quantised weight and any other to replace, in `path`'s folder."""
        model = onnx.ModelProto()
        model.CopyFrom(self.file.model)
        graphs = list(all_graphs(model.graph))
        for number, graph in reversed(list(enumerate(graphs))):  # inner ones first, since their nodes are copied
            nodes = [new for node in graph.node for new in self.edits.get((number, first_output(node)), [node])]
            _refill(graph, nodes, restored)
        model.graph.initializer.extend(_linked(_renamed(place), stored) for place, stored in restored.items())
        with path.with_name(f"{path.name}_kept").open("wb") as data:
            for tensor in all_tensors(model):
                if (stored := self.file.stored.get(tensor.name)) and prod(stored.shape):
                    copy = StoredTensor(Path(data.name), data.tell(), stored.shape, stored.dtype)
                    size = -(-prod(stored.shape) * stored_bits(stored.dtype) // 8)
                    np.memmap(stored.path, np.uint8, "r", stored.offset, size).tofile(data)
                    data.flush()
                    tensor.CopyFrom(_linked(tensor.name, copy))
        path.write_bytes(model.SerializeToString())


def _renamed(place: str) -> str:
    return f"{place}/restored"


def first_output(node: NodeProto) -> str:
    return next(filter(None, node.output), "")


def _refill(graph: onnx.GraphProto, nodes: Sequence[NodeProto], restored: Mapping[str, StoredTensor]) -> None:
    """Give a graph these nodes, reading the restored weights, and drop what nothing reads any more."""
    wanted, kept = {value.name for value in graph.output}, []
    for node in map(deepcopy, reversed(nodes)):
        if not wanted.isdisjoint(node.output):
            node.input[:] = [_renamed(name) if name in restored else name for name in node.input]
            wanted |= names_read(node)
            kept.append(node)
    stored = {tensor.name for tensor in graph.initializer}
    fresh = onnx.GraphProto(
        name=graph.name,
        node=kept[::-1],
        input=[value for value in graph.input if value.name in wanted or value.name not in stored],
        output=graph.output,
        initializer=[tensor for tensor in graph.initializer if tensor.name in wanted],
        value_info=[value for value in graph.value_info if value.type.tensor_type.elem_type in _FLOATS],  # no codes
        sparse_initializer=graph.sparse_initializer,
    )
    graph.CopyFrom(fresh)


def _linked(name: str, stored: StoredTensor) -> TensorProto:
    tensor = TensorProto(name=name, dims=stored.shape, data_type=np_dtype_to_tensor_dtype(stored.dtype))
    if prod(stored.shape) * stored.dtype.itemsize < SMALLEST_EXTERNAL:
        tensor.raw_data = stored.mapped().tobytes()
        return tensor
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=stored.path.name)
    tensor.external_data.add(key="offset", value=str(stored.offset))
    return tensor
