"""Which module of the original each node belongs to, from the names that exporters leave in a graph."""

import ast
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import onnx

from onnxproof.core.graph_walk import names_read

_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"


def scope_of(node: onnx.NodeProto) -> str | None:
    """The module's path as the exporter saw it: "" for the top module, None if the node does not say."""
    for entry in node.metadata_props:
        if entry.key == _DYNAMO_SCOPES:
            try:
                return str(["", *ast.literal_eval(entry.value)][-2])  # the last entry is the operation itself
            except (ValueError, SyntaxError, TypeError, IndexError):
                return None
    if "/" not in node.name:
        return None
    # TorchScript's tracer writes /encoder/layers/layers.0/dense/MatMul, and ours encoder.layers.0.dense/MatMul.
    parts = [part for part in node.name.split("/")[:-1] if part]
    return ".".join(
        part for part, following in zip(parts, [*parts[1:], ""], strict=False) if not following.startswith(f"{part}.")
    )


def owners(nodes: Sequence[onnx.NodeProto], modules: Collection[str]) -> list[str | None]:
    """A node that names no known module goes with the latest node that it reads from."""
    resolve = cache(lambda scope: _resolve(scope, modules))
    found: list[str | None] = []
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        scope = scope_of(node)
        owner = None if scope is None else resolve(scope)
        if owner is None:
            earlier = [producers[name] for name in names_read(node) if name in producers]
            owner = next((found[each] for each in sorted(earlier, reverse=True) if found[each] is not None), None)
        found.append(owner)
        producers.update(dict.fromkeys(node.output, index))
    return found


def _resolve(scope: str, modules: Collection[str]) -> str | None:
    """The exporter may have wrapped the model, traced a part of it, or numbered a module's calls."""
    if not scope:
        return ""
    parts = scope.split(".")
    for end in range(len(parts), 0, -1):
        for start in range(min(end, 3)):
            path = ".".join(parts[start:end])
            for name in (path, re.sub(r"_\d+(?=\.|$)", "", path)):
                endings = [module for module in modules if module.endswith(f".{name}")] if end - start > 1 else []
                if name in modules or len(endings) == 1:
                    return name if name in modules else endings[0]
    return None


def within(module: str | None, ancestor: str) -> bool:
    return module is not None and (not ancestor or module == ancestor or module.startswith(f"{ancestor}."))


@dataclass(frozen=True)
class Borders:
    """For each module, the values that its nodes take from outside it and those that they hand out."""

    taken: dict[str, list[str]]
    given: dict[str, list[str]]

    @property
    def values(self) -> set[str]:
        return {name for side in (self.taken, self.given) for names in side.values() for name in names}


def find_borders(graph: onnx.GraphProto, node_owners: Sequence[str | None]) -> Borders:
    made_in = {name: owner for node, owner in zip(graph.node, node_owners, strict=True) for name in node.output}
    reads = [(name, owner) for node, owner in zip(graph.node, node_owners, strict=True) for name in names_read(node)]
    taken: dict[str, dict[str, None]] = {}
    given: dict[str, dict[str, None]] = {}
    for name, reader in (*reads, *((value.name, None) for value in graph.output)):
        if name in made_in:
            for module in _lineage(made_in[name]):
                if not within(reader, module) and (module or reader is None):
                    given.setdefault(module, {})[name] = None
            for module in _lineage(reader):
                if module and not within(made_in[name], module):
                    taken.setdefault(module, {})[name] = None
    return Borders(*({module: list(names) for module, names in side.items()} for side in (taken, given)))


def _lineage(module: str | None) -> list[str]:
    parts = module.split(".") if module else []
    return [] if module is None else [".".join(parts[:count]) for count in range(len(parts) + 1)]
