"""The place of a fault, and the evidence that every search for it uses: nodes, their modules and their weights."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from onnxproof.core.case import Array
from onnxproof.core.graph_walk import all_graphs, names_read
from onnxproof.core.report import ModuleError
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.recording import Call, Recording

_MOST_NODES = 12
_SELECTING = ("Where", "Expand", "ConstantOfShape")  # these write -inf into masks on purpose
_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(frozen=True)
class Place:
    """Where a fault is. With no module and no nodes, `cause` says why none could be named."""

    cause: str
    module: str | None = None
    nodes: tuple[str, ...] = ()
    depth: tuple[ModuleError, ...] = ()
    path: Path | None = None  # the graph's

    @property
    def finding_fields(self) -> dict[str, object]:
        return {"module": self.module, "nodes": self.nodes, "cause": self.cause}


def node_names(nodes: Sequence[onnx.NodeProto]) -> tuple[str, ...]:
    computing = [node for node in nodes if node.op_type != "Constant"]
    return tuple(node.name or f"{node.op_type} -> {node.output[0]}" for node in computing[-_MOST_NODES:])


def first_not_finite(recording: Recording) -> tuple[Call, onnx.NodeProto, str] | None:
    """The call and the node where values stop being finite, and whether it makes "NaN" or "infinity"."""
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
    floats = {tensor.name: tensor for tensor in tensors if tensor.data_type == onnx.TensorProto.FLOAT}
    stored, to_array = file.stored, onnx.numpy_helper.to_array
    return {name: stored[name].mapped() if name in stored else to_array(tensor) for name, tensor in floats.items()}


def describe_change(own: Mapping[str, Array], in_graph: Mapping[str, Array]) -> str | None:
    """A sentence on the first of the original's weights that the graph has only in another form."""
    for name, weight in own.items():
        named = [array for key, array in in_graph.items() if name in key]
        forms = (form for array in named or in_graph.values() for form in (array, array.T))
        alike = [form for form in forms if form.shape == weight.shape]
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
    pairs = zip(parts, [*parts[1:], ""], strict=False)
    return ".".join(part for part, following in pairs if not following.startswith(f"{part}."))


def owners(nodes: Sequence[onnx.NodeProto], modules: Collection[str]) -> list[str | None]:
    """Each node's module. One that names no known module goes with the latest node that it reads from."""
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
    """A scope's module. The exporter may have wrapped the model, traced a part of it, or numbered a module's calls."""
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


def _within(module: str | None, ancestor: str) -> bool:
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
                if not _within(reader, module) and (module or reader is None):
                    given.setdefault(module, {})[name] = None
            for module in _lineage(reader):
                if module and not _within(made_in[name], module):
                    taken.setdefault(module, {})[name] = None
    return Borders(*({module: list(names) for module, names in side.items()} for side in (taken, given)))


def _lineage(module: str | None) -> list[str]:
    parts = module.split(".") if module else []
    return [] if module is None else [".".join(parts[:count]) for count in range(len(parts) + 1)]
