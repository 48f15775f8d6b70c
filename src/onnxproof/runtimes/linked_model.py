"""A whole graph in memory, with its external data left where it is."""

import os
from pathlib import Path

import onnx

from onnxproof.core.graph_walk import all_graphs, all_nodes


def load_linked(path: Path) -> tuple[onnx.ModelProto, Path]:
    """The model, and the real path to whose folder its external data is now relative.

    Loaders refuse links, and every file in the Hub's cache is one.
    """
    model = onnx.load(path, format="protobuf", load_external_data=False)
    tensors = [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer]
    tensors += [attribute.t for node in all_nodes(model.graph) for attribute in node.attribute]
    entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    files = {entry.value: (path.parent / entry.value).resolve() for entry in entries}
    folder = Path(os.path.commonpath([file.parent for file in files.values()])) if files else path.parent
    for entry in entries:
        entry.value = files[entry.value].relative_to(folder).as_posix()
    return model, folder / path.name
