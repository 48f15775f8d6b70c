"""The inspectors, which look for a fault's place inside an original. Their methods run in the original's process."""

import re
from collections.abc import Collection, Sequence
from math import isfinite
from pathlib import Path
from typing import Any

import onnx

from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.case import Case
from onnxproof.core.graph_walk import all_graphs, names_read
from onnxproof.core.report import ModuleError
from onnxproof.diagnosis.place import (
    Place,
    describe_change,
    first_not_finite,
    node_names,
    owners,
    scope_of,
    weights_read,
)
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.recording import Call, Recorder, Recording, all_values
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE

_MOST_POINTS_SHOWN = 400


class Inspector:
    """The inspector of an original whose inside cannot be seen. It names nodes, with their scope in the graph."""

    def module_names(self, original: Any) -> set[str] | None:
        return None

    def locate_difference(self, original: Any, case: Case, recording: Recording, spool: Path, floor: float) -> Place:
        """Where outputs begin to differ. `floor` is the error that the graph's precision explains in any one module."""
        return Place("The original has no modules that the graph's nodes can be aligned with, so none is named.")

    def changed_weight(self, original: Any, module: str, call: Call, node: onnx.NodeProto) -> str | None:
        return None

    def locate_not_finite(self, original: Any, recording: Recording) -> Place:
        found = first_not_finite(recording)
        if found is None:
            return Place("No node makes NaN or infinity when its value is exposed.")
        call, node, what = found
        module = self._module_of(original, call.graph, node)
        cause = f"This {node.op_type} is the first node that makes {what}."
        change = self.changed_weight(original, module, call, node) if module else None
        return Place(f"{cause} {change}" if change else cause, module, node_names([node]), path=call.path)

    def locate_crash(self, original: Any, paths: Sequence[Path], runtime_error: str) -> Place:
        """The place of the node that ONNX Runtime's error names."""
        named = re.search(r"Name:'([^']+)'|Node \(([^)]+)\)", runtime_error)
        place = named and self.locate_node(original, paths, [named[1] or named[2]], "The runtime stops at this {}.")
        return place or Place("The runtime's message names no node of the graph.")

    def locate_node(self, original: Any, paths: Sequence[Path], names: Collection[str], cause: str) -> Place | None:
        """The node that has one of `names`, or makes a value of one. `cause` has a gap for its operator."""
        for path, graph in ((file, each) for file in paths for each in all_graphs(read_graph(file).model.graph)):
            for node in graph.node:
                if any(name in names for name in (node.name, *node.output)):
                    module = self._module_of(original, graph, node)
                    return Place(cause.format(node.op_type), module, node_names([node]), path=path)
        return None

    def _module_of(self, original: Any, graph: onnx.GraphProto, node: onnx.NodeProto) -> str | None:
        modules = self.module_names(original)
        module = scope_of(node) if modules is None else owners(graph.node, modules)[list(graph.node).index(node)]
        return module or None


class _ByModule(Inspector):
    """The inspector of a PyTorch original. Only the original's process may import PyTorch."""

    def module_names(self, original: Any) -> set[str]:
        return {name for name, _ in original.module.named_modules()}

    def locate_difference(self, original: Any, case: Case, recording: Recording, spool: Path, floor: float) -> Place:
        from onnxproof.diagnosis.by_module import locate_module

        return locate_module(original, case, recording, floor)

    def changed_weight(self, original: Any, module: str, call: Call, node: onnx.NodeProto) -> str | None:
        from onnxproof.diagnosis.by_module import changed_weight

        return changed_weight(original, module, call, [node])


class _ByNode(Inspector):
    """The inspector of an ONNX original."""

    def locate_difference(self, original: Any, case: Case, recording: Recording, spool: Path, floor: float) -> Place:
        return _first_differing_node(Recorder(original.program, spool).record(case, all_values), recording, floor)


INSPECTORS = {"modules": _ByModule(), "nodes": _ByNode(), "none": Inspector()}


def _first_differing_node(original: Recording, candidate: Recording, floor: float) -> Place:
    """The first node whose result is further from the original's, by name, than its inputs and `floor` explain."""
    for theirs, ours in zip(original.calls, candidate.calls, strict=False):
        errors = _errors(theirs, ours)
        if errors.keys() <= {value.name for value in ours.graph.output} and len(ours.graph.node) > 1:
            return Place("The two graphs share no inner value's name, so no node is named.")
        if place := _first_jump(theirs, ours, errors, floor):
            return place
    return Place("The error grows from node to node, and no single one stands out.")


def _errors(theirs: Call, ours: Call) -> dict[str, float]:
    errors = {}
    for name in (name for node in ours.graph.node for name in node.output):
        actual, desired = ours.value(name), theirs.value(name)
        if actual is not None and desired is not None:
            errors[name] = distance([Pair(actual, desired)]).error if actual.shape == desired.shape else float("inf")
    return errors


def _first_jump(theirs: Call, ours: Call, errors: dict[str, float], floor: float) -> Place | None:
    inherited: dict[str, float] = {}
    depth, culprit = [], None
    for node in ours.graph.node:
        before = max((inherited.get(name, 0.0) for name in names_read(node)), default=0.0)
        # Errors of reduced precision are too large for a multiple of them to leave any fault outside.
        limit = 2 * before + floor if floor else NOISE_MULTIPLE * max(before, FLOAT32_EPSILON)
        for name in node.output:
            inherited[name] = max(before, errors.get(name, 0.0))
            if name in errors:
                error = errors[name] if isfinite(errors[name]) else None
                depth.append(ModuleError(module=scope_of(node) or node.name or name, error=error))
                if culprit is None and not errors[name] <= limit:
                    culprit = node, name, limit, len(depth)
    if culprit is None:
        return None
    node, name, limit, position = culprit
    paired = errors.keys() - {name}
    nodes = ours.nodes_behind(name, paired)
    own = weights_read(read_graph(theirs.path), theirs.nodes_behind(name, paired))
    change = describe_change(own, weights_read(read_graph(ours.path), nodes))
    cause = f"The value {name} differs by {errors[name]:.1e}, where its inputs explain {limit:.1e}."
    stride = -(-len(depth) // _MOST_POINTS_SHOWN)
    shown = tuple(depth[(position - 1) % stride :: stride])
    return Place(f"{change} {cause}" if change else cause, scope_of(node) or None, node_names(nodes), shown)
