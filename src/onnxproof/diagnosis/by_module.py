"""Names the first module of a PyTorch original whose own error is beyond its noise. It runs in that one's process.

A first run pairs the tensors at each module's border with the graph's values there. Two more runs, in float32 and in
float64, overwrite each of those tensors with the graph's. What is then left of a difference is the module's own, and
the gap between the two runs is its rounding noise.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any

import onnx
import torch

from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.case import Array, Case
from onnxproof.core.graph_walk import names_read
from onnxproof.core.report import ModuleError
from onnxproof.diagnosis.place import Borders, Place, describe_change, find_borders, node_names, owners, weights_read
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.recording import Call, Recording
from onnxproof.sources.pytorch.arithmetic import in_float64
from onnxproof.sources.pytorch.original import TorchOriginal
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE

# Gets the tensor's number in the run, its module, whether it is an output, the module that answers for it, and it.
_Visitor = Callable[[int, str, bool, str, torch.Tensor], None]
_CLEARLY_BEYOND = 2  # an error just over its limit is blamed only if no other is further over
_GROSS, _NEGLIGIBLE = 1e-3, 3e-5


@dataclass
class BorderValue:
    """A tensor of the original and the graph's value for it. A module answers for its children's inputs."""

    module: str
    call: Call
    value: str
    error: float
    own_error: float = 0.0
    noise: float = 0.0
    limit: float = 0.0


@dataclass(frozen=True)
class Misfit:
    """A module whose only result in the graph has another shape than in the original."""

    module: str
    call: Call
    value: str
    shape: tuple[int, ...]
    wanted: tuple[int, ...]


class ForcedRuns:
    def __init__(self, original: TorchOriginal, case: Case) -> None:
        self._original, self._case = original, case
        self._masks = _masks(original, case)
        self.misfits: dict[int, Misfit] = {}

    def pair(self, recording: Recording, borders: list[Borders]) -> dict[int, BorderValue]:
        candidates: dict[tuple[str, bool], list[tuple[Call, str]]] = defaultdict(list)
        for call, border in zip(recording.calls, borders, strict=True):
            for is_output, side in ((False, border.taken), (True, border.given)):
                for module, names in side.items():
                    candidates[module, is_output] += [(call, name) for name in names]
        points = {}

        def visit(number: int, module: str, is_output: bool, responsible: str, tensor: torch.Tensor) -> None:
            own = tensor.detach().numpy()
            values = ((call, name, call.value(name)) for call, name in candidates[module, is_output])
            fitting = ((call, name, value) for call, name, value in values if value is not None and _fits(value, own))
            if errors := [(self._error(value, own), call, name, value.shape) for call, name, value in fitting]:
                error, call, name, shape = min(errors, key=lambda entry: entry[0])
                # Inside the graph the same rows may be grouped otherwise, but not in what it gives out.
                if shape != own.shape and any(name == each.name for each in call.graph.output):
                    self.misfits[number] = Misfit(module, call, name, shape, own.shape)
                points[number] = BorderValue(responsible, call, name, error)
            elif is_output and len(candidates[module, True]) == 1:
                call, name = candidates[module, True][0]
                if (value := call.value(name)) is not None:
                    self.misfits[number] = Misfit(module, call, name, value.shape, own.shape)

        self._run(visit)
        return points

    def measure_own_errors(self, points: Mapping[int, BorderValue]) -> None:
        module = self._original.module
        weights = {tensor.untyped_storage().data_ptr() for tensor in (*module.parameters(), *module.buffers())}
        computed: dict[int, Array] = {}

        def visit(number: int, name: str, is_output: bool, responsible: str, tensor: torch.Tensor) -> None:
            point, own = points.get(number), tensor.detach().numpy()
            value = point.call.value(point.value) if point else None
            if point is None or value is None or not _fits(value, own):
                return
            if number in computed:
                point.noise = self._error(computed.pop(number), own)
            else:
                point.own_error, computed[number] = self._error(value, own), own.copy()
            if tensor.untyped_storage().data_ptr() not in weights and 0 not in tensor.stride():
                own[...] = value.reshape(own.shape)

        self._run(visit)
        with suppress(RuntimeError, TypeError):  # an operator with no float64 kernel: the floor on noise serves
            self._run(visit, precise=True)

    def _error(self, actual: Array, desired: Array) -> float:
        mask = self._masks.get(desired.shape[:2]) if desired.ndim == 3 else None
        return distance([Pair(actual.reshape(desired.shape), desired, mask)]).error

    def _run(self, visit: _Visitor, precise: bool = False) -> None:
        with _visited(self._original.module, visit):
            self._original.run_apart(self._case, in_float64() if precise else ExitStack(), precise)


def _masks(original: TorchOriginal, case: Case) -> dict[tuple[int, ...], Array]:
    """The case's masks, by shape. Exporters differ, harmlessly, in what they compute under padding."""
    signature = original.describe().signature
    masks = [
        (case.inputs[spec.name] != 0)[..., : case.steps[0] if case.steps and signature.is_stepped(spec) else None]
        for spec in signature.inputs
        if spec.role == "mask" and spec.shape and spec.name in case.inputs
    ]
    return {mask.shape: mask for mask in masks if mask.ndim == 2}


def _fits(value: Array, tensor: Array) -> bool:
    """Whether both have the same rows, however they are grouped."""
    same_rows = value.shape[-1:] == tensor.shape[-1:] and min(value.ndim, tensor.ndim) <= 2
    return value.size == tensor.size > 0 and (same_rows or value.squeeze().shape == tensor.squeeze().shape)


@contextmanager
def _visited(root: torch.nn.Module, visit: _Visitor) -> Iterator[None]:
    running, count = [""], 0

    def each(module: str, is_output: bool, structure: Any) -> None:
        nonlocal count
        for tensor in _float_tensors(structure):
            count += 1
            visit(count, module, is_output, running[-1], tensor)

    def before(name: str, inputs: Any) -> None:
        each(name, False, inputs)
        running.append(name)

    def after(name: str, output: Any) -> None:
        each(name, True, output)
        running.pop()

    with ExitStack() as stack:
        for name, module in root.named_modules():
            on_entry = lambda module, args, kwargs, name=name: before(name, (args, kwargs))  # noqa: E731
            on_exit = lambda module, args, output, name=name: after(name, output)  # noqa: E731
            stack.enter_context(module.register_forward_pre_hook(on_entry, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(on_exit))
        yield


def _float_tensors(structure: Any) -> Iterator[torch.Tensor]:
    if isinstance(structure, torch.Tensor):
        if structure.dtype in (torch.float32, torch.float64):
            yield structure
    elif isinstance(structure, Mapping | tuple | list):
        for item in structure.values() if isinstance(structure, Mapping) else structure:
            yield from _float_tensors(item)


def locate_module(original: TorchOriginal, case: Case, recording: Recording, floor: float) -> Place:
    """The module at fault. `floor` is the error that the graph's precision explains in any one: 0 for float32."""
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
        return Place(cause, misfit.module or None, node_names(nodes), depth, misfit.call.path)
    if culprit is None:
        return Place("No module that could be aligned has an error of its own beyond its noise.", depth=depth)
    call = culprit.call
    settled = {point.value for point in points.values() if point.call is call} - {culprit.value}
    owner_of = dict(zip((node.output[0] for node in call.graph.node), node_owners[id(call.graph)], strict=True))
    behind = call.nodes_behind(culprit.value, settled)
    nodes = [node for node in behind if owner_of[node.output[0]] == culprit.module] or behind
    subject = "Its own error" if culprit.module else "The top module's own error, outside all its children,"
    cause = f"{subject} is {culprit.own_error:.1e}, where rounding explains {culprit.limit:.1e}."
    if culprit.own_error <= culprit.limit:
        cause = f"{cause} No module is beyond that, and this one has the most."
    change = changed_weight(original, culprit.module, call, behind)
    return Place(f"{change} {cause}" if change else cause, culprit.module or None, node_names(nodes), depth, call.path)


def changed_weight(original: TorchOriginal, module: str, call: Call, nodes: list[onnx.NodeProto]) -> str | None:
    owner = original.module.get_submodule(module)
    tensors = (*owner.named_parameters(module, recurse=False), *owner.named_buffers(module, recurse=False))
    own = {name: tensor.detach().numpy() for name, tensor in tensors if tensor.is_floating_point()}
    return describe_change(own, weights_read(read_graph(call.path), nodes))


def _first_lasting_misfit(
    misfits: dict[int, Misfit], points: dict[int, BorderValue], culprit: BorderValue | None, floor: float
) -> Misfit | None:
    """The first wrong shape after the last value that agrees. One that agreement follows was only another grouping.

    In reduced precision errors add up along the model, so a later value of the right shape counts as agreement.
    """
    end = next((number for number, point in points.items() if point is culprit and not floor), inf)
    earlier = (number for number in points if number < end and number not in misfits)
    agreeing = [number for number in earlier if floor or points[number].error < _NEGLIGIBLE]
    return next((misfit for number, misfit in misfits.items() if max(agreeing, default=0) < number < end), None)


def _culprit(points: list[BorderValue], floor: float) -> BorderValue | None:
    """The first module that is clearly beyond its limit. In reduced precision all of them err, so it is the worst."""
    if floor:
        return max(points, key=lambda point: point.own_error if isfinite(point.own_error) else 0.0)  # as of a mask
    beyond = [point for point in points if not point.own_error <= point.limit]
    return next((each for each in beyond if each.own_error > _CLEARLY_BEYOND * each.limit), next(iter(beyond), None))


def _without_mispairings(points: dict[int, BorderValue], floor: float) -> dict[int, BorderValue]:
    """The points, but for those where an exporter moved work across a border, as by folding a batch norm.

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
