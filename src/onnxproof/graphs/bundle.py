"""A bundle: the graph files of one network in one variant."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from onnxproof.core.errors import GraphError
from onnxproof.graphs.graph_file import GraphFile, read_graph

# `first` takes a prompt, or is the whole model; `later` takes the steps that follow, on the state.
# A multimodal model has an `embedding` for its tokens, and an encoder for each `image` or for `audio`.
Part = Literal["encoder", "image", "audio", "embedding", "first", "later"]


@dataclass(frozen=True)
class GraphSet:
    """The files that a client runs together, by their part in that."""

    files: Mapping[Part, Path]

    @classmethod
    def of(cls, first: Path, later: Path | None = None, **before: Path | None) -> "GraphSet":
        parts = before | {"first": first, "later": later}
        return cls({part: path for part in get_args(Part) if (path := parts.get(part))})

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(self.files.values()))

    @property
    def name(self) -> str:
        """The files that tell this set from the others of its bundle."""
        return " + ".join(dict.fromkeys(path.name for part, path in self.files.items() if part in ("first", "later")))


@dataclass(frozen=True)
class Bundle:
    """Sets of graphs, with `notes` on how they were chosen. Files are read once: make a new bundle after a change."""

    root: Path
    sets: tuple[GraphSet, ...]
    notes: tuple[str, ...] = ()

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for each in self.sets for path in each.paths))

    @cached_property
    def graphs(self) -> list[GraphFile]:
        """The files, read. Raises GraphError if one is missing or unusable."""
        if missing := [path for path in self.paths if not os.path.lexists(path)]:
            raise GraphError(f"{missing[0]} is missing, and the model needs it.")
        return [read_graph(path) for path in self.paths]

    @cached_property
    def fault(self) -> GraphError | None:
        """Why the graphs cannot be read, if they cannot."""
        try:
            self.graphs  # noqa: B018
        except GraphError as error:
            return error
        return None

    @property
    def files(self) -> list[Path]:
        """The graphs that exist, with their external data."""
        if self.fault:
            return [path for path in self.paths if path.is_file()]
        return list(dict.fromkeys(path for graph in self.graphs for path in (graph.path, *graph.data_files)))

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @property
    def opset(self) -> int:
        """The oldest version of ONNX's own operators that a graph has."""
        return min((x.version for graph in self.graphs for x in graph.model.opset_import if not x.domain), default=0)

    def renamed(self, rename: Callable[[Path], Path]) -> "Bundle":
        sets = (GraphSet({part: rename(path) for part, path in each.files.items()}) for each in self.sets)
        return Bundle(self.root, tuple(sets))
