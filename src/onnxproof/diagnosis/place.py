"""The place of a fault, and the evidence on nodes and weights that every search for it uses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx

from onnxproof.core.case import Array
from onnxproof.core.graph_walk import all_graphs
from onnxproof.core.report import ModuleError
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.recording import Call, Recording

_MOST_NODES = 12


@dataclass(frozen=True)
class Place:
    """With no module and no nodes, `cause` says why none could be named."""

    cause: str
    module: str | None = None
    nodes: tuple[str, ...] = ()
    depth: tuple[ModuleError, ...] = ()


def node_names(nodes: Sequence[onnx.NodeProto]) -> tuple[str, ...]:
    telling = [node for node in nodes if node.op_type != "Constant"]
    return tuple(node.name or f"{node.op_type} -> {node.output[0]}" for node in telling[-_MOST_NODES:])


_SELECTING = ("Where", "Expand", "ConstantOfShape")  # these write -inf into masks on purpose


def first_not_finite(recording: Recording) -> tuple[Call, onnx.NodeProto, str] | None:
    """The call, the node, and whether it makes "NaN" or "infinity"."""
    for call in recording.calls:
        producers = {name: node for node in call.graph.node for name in node.output}
        if spoiled := next((value.name for value in call.graph.output if _state(call, value.name)), None):
            trail = [spoiled]
            while sources := [name for name in producers[trail[-1]].input if _state(call, name)]:
                trail.append(max(sources, key=lambda name: _state(call, name) == "NaN"))
            with_nan = [name for name in trail if _state(call, name) == "NaN"]
            masked = producers[trail[-1]].op_type in _SELECTING and with_nan
            origin = with_nan[-1] if masked else trail[-1]
            return call, producers[origin], _state(call, origin)
    return None


def _state(call: Call, name: str) -> str:
    value = call.value(name)
    if value is None or np.isfinite(value).all():
        return ""
    return "NaN" if np.isnan(value).any() else "infinity"


def weights_read(file: GraphFile, nodes: Iterable[onnx.NodeProto]) -> dict[str, Array]:
    read = {name for node in nodes for name in node.input}
    tensors = (tensor for graph in all_graphs(file.model.graph) for tensor in graph.initializer if tensor.name in read)
    return {
        tensor.name: file.stored[tensor.name].mapped()
        if tensor.name in file.stored
        else onnx.numpy_helper.to_array(tensor)
        for tensor in tensors
        if tensor.data_type == onnx.TensorProto.FLOAT
    }


def describe_change(own: Mapping[str, Array], in_graph: Mapping[str, Array]) -> str | None:
    """A sentence on the first of the original's weights that the graph has only in another form."""
    for name, weight in own.items():
        named = [array for key, array in in_graph.items() if name in key]
        alike = [
            form for array in named or in_graph.values() for form in (array, array.T) if form.shape == weight.shape
        ]
        if not alike or any(np.array_equal(form, weight) for form in alike):
            continue
        closest = min(alike, key=lambda form: np.nan_to_num(abs(form - weight), nan=1, posinf=1).sum())
        for label, dtype in (("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)):
            if np.array_equal(closest, weight.astype(dtype).astype(np.float32)):
                return f"The weight {name} differs from the checkpoint's: it was rounded to {label}."
        # An exporter may fold other numbers into a weight. It then renames it, and changes all of it.
        count = int((closest != weight).sum())
        if named or count < weight.size or abs(closest - weight).max() < 0.1 * abs(weight).max():
            extent = f"in {count} of {weight.size} values, by up to {abs(closest - weight).max():.3g}"
            return f"The weight {name} differs from the checkpoint's {extent}."
    return None
