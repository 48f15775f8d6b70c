"""Whether the weights that some nodes read are those of the checkpoint."""

from collections.abc import Iterable, Mapping

import ml_dtypes
import numpy as np
import onnx

from onnxproof.core.case import Array
from onnxproof.core.graph_walk import all_graphs
from onnxproof.graphs.graph_file import GraphFile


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
