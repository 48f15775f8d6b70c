"""Looking at exported graphs and running them directly."""

import numpy as np
import onnx
import onnxruntime


def ports(values):
    return {
        value.name: [dimension.dim_param or dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        for value in values
    }


def interface(path):
    graph = onnx.load(path, load_external_data=False).graph
    return ports(graph.input), ports(graph.output)


def run_graph(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {name: np.asarray(value) for name, value in feeds.items()})
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))
