"""Graphs whose external data lies behind links. Loaders refuse those, and every file in the Hub's cache is one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from onnxproof.core.folders import scratch_folder
from onnxproof.core.graph_walk import all_graphs, all_nodes
from onnxproof.core.wire import is_ort_format


def load_linked(path: Path) -> tuple[onnx.ModelProto, Path]:
    """The model without its external data, and the real path to whose folder that data is now relative."""
    model, entries = _with_locations(path)
    files = {entry.value: (path.parent / entry.value).resolve() for entry in entries}
    folder = Path(os.path.commonpath([file.parent for file in files.values()])) if files else path.parent
    for entry in entries:
        entry.value = files[entry.value].relative_to(folder).as_posix()
    return model, folder / path.name


@contextmanager
def without_links(graph: Path, *beside: Path) -> Iterator[list[Path]]:
    """These files, or copies with the graph's data if that is linked: for a runtime that loads only from a path."""
    graphs = (graph, *(each for each in beside if each.suffix == ".onnx"))
    linked = (each for each in graphs if each.is_symlink() and not is_ort_format(each))
    data = {each.parent / entry.value for each in linked for entry in _with_locations(each)[1]}
    if not any(map(Path.is_symlink, data)):
        yield [graph, *beside]
        return
    root = os.path.commonpath([path.absolute().parent for path in (graph, *beside)])
    with scratch_folder() as scratch:
        copies = [scratch / os.path.relpath(path, root) for path in (graph, *beside, *data)]
        for path, copy in zip((graph, *beside, *data), copies, strict=True):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        yield copies[: 1 + len(beside)]


def _with_locations(path: Path) -> tuple[onnx.ModelProto, list[onnx.StringStringEntryProto]]:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    tensors = [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer]
    tensors += [attribute.t for node in all_nodes(model.graph) for attribute in node.attribute]
    return model, [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
