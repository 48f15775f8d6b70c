"""For ONNX against ONNX: names the first node whose result is further from the original's than its inputs explain."""

from math import isfinite

from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.graph_walk import names_read
from onnxproof.core.report import ModuleError
from onnxproof.diagnosis.place import Place, describe_change, node_names, weights_read
from onnxproof.diagnosis.scopes import scope_of
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.recording import Call, Recording
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE

_MOST_POINTS_SHOWN = 400


def locate_node(original: Recording, candidate: Recording, floor: float) -> Place:
    """Values are paired by name. `floor` is the error that the candidate's precision explains in any one node."""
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
