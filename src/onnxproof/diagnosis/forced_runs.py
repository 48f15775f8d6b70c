"""Runs a PyTorch original beside a recording of the graph. Everything here runs in the original's process.

A first run pairs the tensors at each module's border with the graph's values there. Two more runs, in float32 and in
float64, overwrite each of those tensors with the graph's. What is then left of a difference is the module's own, and
the gap between the two runs is its rounding noise.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.case import Array, Case
from onnxproof.diagnosis.scopes import Borders
from onnxproof.graphs.recording import Call, Recording
from onnxproof.sources.pytorch.arithmetic import in_float64
from onnxproof.sources.pytorch.original import TorchOriginal

# Gets the tensor's number in the run, its module, whether it is an output, the module that answers for it, and it.
_Visitor = Callable[[int, str, bool, str, torch.Tensor], None]


@dataclass
class BorderValue:
    """A tensor of the original and the graph's value for it. A module answers for its children's inputs."""

    module: str
    is_output: bool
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
            fitting = [
                (self._error(value, own), call, name)
                for call, name, value in values
                if value is not None and _fits(value, own)
            ]
            if fitting:
                error, call, name = min(fitting, key=lambda entry: entry[0])
                self._note_regrouped_output(number, module, call, name, own)
                points[number] = BorderValue(responsible, is_output, call, name, error)
            elif is_output and len(candidates[module, True]) == 1:
                call, name = candidates[module, True][0]
                if (value := call.value(name)) is not None:
                    self.misfits[number] = Misfit(module, call, name, value.shape, own.shape)

        self._run(visit)
        return points

    def _note_regrouped_output(self, number: int, module: str, call: Call, name: str, own: Array) -> None:
        """Inside the graph the same rows may be grouped otherwise, but not in what it gives out."""
        value = call.value(name)
        if value is not None and value.shape != own.shape and any(name == each.name for each in call.graph.output):
            self.misfits[number] = Misfit(module, call, name, value.shape, own.shape)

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
    """Exporters differ, harmlessly, in what they compute under padding."""
    signature = original.describe().signature
    masks = [
        (case.inputs[spec.name] != 0)[..., : case.steps[0] if case.steps and signature.is_stepped(spec) else None]
        for spec in signature.inputs
        if spec.role == "mask" and spec.shape and spec.name in case.inputs
    ]
    return {mask.shape: mask for mask in masks if mask.ndim == 2}


def _fits(value: Array, tensor: Array) -> bool:
    """The same rows, however they are grouped."""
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
