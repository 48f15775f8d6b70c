"""A copy of an export, open for editing."""

import json
from pathlib import Path
from typing import Any

import onnx

from ..graph import Graph


class Folder:
    """The graph and JSON files are read when first asked for, and `save` writes those back."""

    def __init__(self, path: Path, graph: str) -> None:
        self.path = path
        self._graph_file = path / graph
        self._graph: Graph | None = None
        self._documents: dict[str, Any] = {}

    @property
    def graph(self) -> Graph:
        self._graph = self._graph or Graph(self._graph_file)
        return self._graph

    def json(self, name: str) -> Any:
        if name not in self._documents:
            self._documents[name] = json.loads((self.path / name).read_text())
        return self._documents[name]

    def save(self) -> None:
        for name, document in self._documents.items():
            (self.path / name).write_text(json.dumps(document, indent=2, ensure_ascii=False))
        if self._graph:
            _remove_dead_nodes(self._graph.proto)
            self._graph.save()


def _remove_dead_nodes(graph: onnx.GraphProto) -> None:
    """They would still hold the limit that a fault has lost, as no exporter's graph does."""
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(graph.node[index].input)
