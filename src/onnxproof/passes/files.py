"""Reads a graph with its weights for a tool, and writes what the tool made of it."""

from pathlib import Path

import onnx

from onnxproof.core.graph_names import DATA_SUFFIX, RMS_NORM
from onnxproof.core.graph_walk import all_graphs
from onnxproof.core.wire import SMALLEST_EXTERNAL
from onnxproof.graphs.graph_file import all_tensors, read_graph

_OF_FLOATS = {"GroupQueryAttention", "RotaryEmbedding", "LinearAttention", "CausalConvWithState", "MatMulNBits"}
_OF_FLOATS |= {RMS_NORM, "SkipSimplifiedLayerNormalization", "SkipLayerNormalization"}


def load_typed(path: Path) -> tuple[onnx.ModelProto, bool]:
    """The model with its weights and the type of every value, and whether it had a data file.

    Types are inferred before the weights are read, since inference cannot take a model of over 2 GiB.
    """
    file = read_graph(path)
    model = onnx.shape_inference.infer_shapes(_with_runtime_types(file.model))
    for tensor in all_tensors(model):
        if stored := file.stored.get(tensor.name):
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = stored.mapped().tobytes()
    return model, bool(file.data_files)


def _with_runtime_types(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares the results of ONNX Runtime's own operators, at which ONNX's inference would stop."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    for graph in all_graphs(model.graph):
        typed = {"", *(value.name for value in (*graph.value_info, *graph.output))}
        results = [name for node in graph.node if node.op_type in _OF_FLOATS for name in node.output]
        graph.value_info.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in results
            if name not in typed
        )
    return model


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
