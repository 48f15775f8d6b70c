"""Names the first module of a PyTorch original whose own error is beyond its noise. It runs in that one's process."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf, isfinite

import onnx

from onnxproof.core.case import Case
from onnxproof.core.graph_walk import names_read
from onnxproof.core.report import ModuleError
from onnxproof.diagnosis.forced_runs import BorderValue, ForcedRuns, Misfit
from onnxproof.diagnosis.place import Place, describe_change, node_names, weights_read
from onnxproof.diagnosis.scopes import find_borders, owners
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.recording import Call, Recording
from onnxproof.sources.pytorch.original import TorchOriginal
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE

_CLEARLY_BEYOND = 2  # an error just over its limit is blamed only if no other is further over
_GROSS, _NEGLIGIBLE = 1e-3, 3e-5


def locate_module(original: TorchOriginal, case: Case, recording: Recording, floor: float) -> Place:
    """`floor` is the error that the graph's precision explains in any one module: 0 for float32."""
    modules = {name for name, _ in original.module.named_modules()}
    graphs = {id(call.graph): call.graph for call in recording.calls}
    node_owners = {key: owners(graph.node, modules) for key, graph in graphs.items()}
    borders = {key: find_borders(graph, node_owners[key]) for key, graph in graphs.items()}
    runs = ForcedRuns(original, case)
    points = _without_mispairings(runs.pair(recording, [borders[id(call.graph)] for call in recording.calls]), floor)
    if not any(point.module for point in points.values()):
        return Place("No node of the graph could be aligned with a module of the original, so none is named.")
    runs.measure_own_errors(points)
    for point in points.values():
        point.limit = max(NOISE_MULTIPLE * max(point.noise if isfinite(point.noise) else 0.0, FLOAT32_EPSILON), floor)
    depth, culprit = tuple(_depth(points)), _culprit(list(points.values()), floor)
    if misfit := _first_lasting_misfit(runs.misfits, points, culprit, floor):
        nodes = misfit.call.nodes_behind(misfit.value, {point.value for point in points.values()} - {misfit.value})
        cause = f"Its result has the shape {list(misfit.shape)} instead of {list(misfit.wanted)}."
        return Place(cause, misfit.module or None, node_names(nodes), depth)
    if culprit is None:
        return Place("No module that could be aligned has an error of its own beyond its noise.", depth=depth)
    call = culprit.call
    sound = {point.value for point in points.values() if point.call is call} - {culprit.value}
    owner_of = dict(zip((node.output[0] for node in call.graph.node), node_owners[id(call.graph)], strict=True))
    behind = call.nodes_behind(culprit.value, sound)
    nodes = [node for node in behind if owner_of[node.output[0]] == culprit.module] or behind
    subject = "Its own error" if culprit.module else "The top module's own error, outside all its children,"
    cause = f"{subject} is {culprit.own_error:.1e}, where rounding explains {culprit.limit:.1e}."
    if culprit.own_error <= culprit.limit:
        cause = f"{cause} No module is beyond that, and this one has the most."
    change = changed_weight(original, culprit.module, call, behind)
    return Place(f"{change} {cause}" if change else cause, culprit.module or None, node_names(nodes), depth)


def changed_weight(original: TorchOriginal, module: str, call: Call, nodes: list[onnx.NodeProto]) -> str | None:
    owner = original.module.get_submodule(module)
    tensors = (*owner.named_parameters(module, recurse=False), *owner.named_buffers(module, recurse=False))
    own = {name: tensor.detach().numpy() for name, tensor in tensors if tensor.is_floating_point()}
    return describe_change(own, weights_read(read_graph(call.path), nodes))


def _first_lasting_misfit(
    misfits: dict[int, Misfit], points: dict[int, BorderValue], culprit: BorderValue | None, floor: float
) -> Misfit | None:
    """The first wrong shape after the last value that agrees. One that agreement follows was only another layout."""
    end = next((number for number, point in points.items() if point is culprit), float("inf"))
    agreeing = [
        number
        for number, point in points.items()
        if number < end and number not in misfits and point.error < max(_NEGLIGIBLE, floor)
    ]
    return next((misfit for number, misfit in misfits.items() if max(agreeing, default=0) < number < end), None)


def _culprit(points: list[BorderValue], floor: float) -> BorderValue | None:
    """The first module that is clearly beyond its limit. In reduced precision all of them err, so it is the worst."""
    if floor:
        return max(points, key=lambda point: point.own_error if isfinite(point.own_error) else inf)
    beyond = [point for point in points if not point.own_error <= point.limit]
    return next((each for each in beyond if each.own_error > _CLEARLY_BEYOND * each.limit), next(iter(beyond), None))


def _without_mispairings(points: dict[int, BorderValue], floor: float) -> dict[int, BorderValue]:
    """An exporter may move work across a module's border, as when it folds a batch norm into a convolution.

    The value there is then far from the original's, and yet all that is computed from it agrees.
    """
    negligible, gross = max(_NEGLIGIBLE, floor), max(_GROSS, 2 * floor)
    errors: dict[tuple[int, str], list[tuple[int, float]]] = defaultdict(list)
    for number, point in points.items():
        errors[id(point.call), point.value].append((number, point.error))

    def is_mispaired(number: int, point: BorderValue) -> bool:
        if any(later > number and error < negligible for later, error in errors[id(point.call), point.value]):
            return True
        reached, following = {point.value}, []
        for node in point.call.graph.node:
            if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(names_read(node)):
                for name in node.output:
                    if paired := errors.get((id(point.call), name)):
                        following.append(min(error for _, error in paired))
                    else:
                        reached.add(name)
        return bool(following) and max(following) < min(negligible, point.error * gross)

    kept, past_the_fault = {}, False
    for number, point in points.items():
        if past_the_fault or point.error < gross or not is_mispaired(number, point):
            kept[number] = point
            past_the_fault |= not point.error < gross
    return kept


def _depth(points: dict[int, BorderValue]) -> Iterator[ModuleError]:
    """Each module's worst point, in the order in which the modules finish."""
    worst: dict[str, BorderValue] = {}
    for point in points.values():
        earlier = worst.pop(point.module, point)
        worst[point.module] = max(point, earlier, key=lambda each: each.own_error / each.limit)
    for module, point in worst.items():
        if module:
            error, own_error = (value if isfinite(value) else None for value in (point.error, point.own_error))
            yield ModuleError(module=module, error=error, own_error=own_error, limit=point.limit)
