"""Reads a graph with its weights for a tool, and writes what the tool made of it."""

from pathlib import Path

import onnx

from onnxproof.core.graph_names import DATA_SUFFIX
from onnxproof.core.graph_walk import all_graphs
from onnxproof.core.wire import SMALLEST_EXTERNAL
from onnxproof.graphs.graph_file import all_tensors, read_graph


def load_typed(path: Path) -> tuple[onnx.ModelProto, bool]:
    """The model with its weights and the type of every value, and whether it had a data file.

    Types are inferred before the weights are read, since inference cannot take a model of over 2 GiB.
    """
    file = read_graph(path)
    model = onnx.shape_inference.infer_shapes(file.model)
    for tensor in all_tensors(model):
        if stored := file.stored.get(tensor.name):
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = stored.mapped().tobytes()
    return model, bool(file.data_files)


def save(model: onnx.ModelProto, path: Path, *, external: bool) -> None:
    """Write the model. Weights that go to a data file are taken out of `model`."""
    data = path.with_name(path.name + DATA_SUFFIX)
    data.unlink(missing_ok=True)  # ONNX would append to it
    if external:
        for tensor in (tensor for graph in all_graphs(model.graph) for tensor in graph.initializer):
            if len(tensor.raw_data) >= SMALLEST_EXTERNAL:
                onnx.external_data_helper.set_external_data(tensor, data.name)
    onnx.save_model(model, path)
    if data.exists():
        data.chmod(path.stat().st_mode)  # ONNX makes it readable by its owner alone
