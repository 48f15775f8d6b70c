"""The buffers in which a module remembers its calls. Each becomes one more input and one more output."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from math import lcm
from typing import Any

import numpy as np
import torch

from onnxproof.core.case import Array, Arrays
from onnxproof.sources.pytorch.memory import Memory, held_numbers, restored_afterwards
from onnxproof.sources.pytorch.original import Tensors, as_tensors
from onnxproof.sources.pytorch.private_api import table_holding

CALLS = 8
_LATE_CALL = lcm(*range(1, 17), 1024, 10_000)  # the usual periods divide it
Call = Callable[[Tensors], Tensors]


@contextmanager
def holding(root: torch.nn.Module, state: Tensors) -> Iterator[Callable[[], Tensors]]:
    """The module with `state` in place of its own tensors of those names. Yields what reads them."""
    places = {name: (_table(root, name), name.rpartition(".")[2]) for name in state}
    own = {name: table[key] for name, (table, key) in places.items()}
    for name, (table, key) in places.items():
        table[key] = state[name].clone()  # it may be written to
    try:
        yield lambda: read(root, state)
    finally:
        for name, (table, key) in places.items():
            table[key] = own[name]


def replaceable_tensors(root: torch.nn.Module) -> set[str]:
    """No tracer sees a tensor that is put into a TorchScript module."""
    compiled = {path for path, module in root.named_modules() if isinstance(module, torch.jit.ScriptModule)}
    return {name for name in Memory.names_in(root) if name.rpartition(".")[0] not in compiled}


def read(root: torch.nn.Module, names: Collection[str]) -> Tensors:
    return {name: _table(root, name)[name.rpartition(".")[2]].clone() for name in names}


def _table(root: torch.nn.Module, name: str) -> dict[str, Any]:
    path, _, key = name.rpartition(".")
    return table_holding(dict(root.named_modules(remove_duplicate=False))[path], key)


@dataclass(frozen=True)
class Step:
    """One of several calls in a row: its arguments, the state before and after it, and its results."""

    inputs: Arrays
    before: Arrays
    after: Arrays
    outputs: Arrays


class Calls:
    """A module called as its users call it: several times in a row, with nothing handed in or out but its own."""

    def __init__(self, root: torch.nn.Module, call: Call, sample: Arrays) -> None:
        self._root, self._call, self._sample, self._memory = root, call, sample, Memory()

    @cached_property
    def _inputs(self) -> list[Arrays]:
        """Integers move too, unless they are lengths or indices that only suit in their place."""

        def series(kinds: str) -> list[Arrays]:
            varied = {name: array for name, array in self._sample.items() if array.dtype.kind in kinds}
            later = ({name: _shuffled(array, turn) for name, array in varied.items()} for turn in range(1, CALLS))
            return [self._sample, *(self._sample | each for each in later)]

        has_integers = any(array.dtype.kind in "iu" for array in self._sample.values())
        return series("fiu" if has_integers and len(self.in_a_row((), series("fiu"))) == CALLS else "f")

    def in_a_row(self, names: Collection[str], inputs: Sequence[Arrays] = ()) -> list[Step]:
        """As many calls as the module takes: a cache may fill up."""
        steps: list[Step] = []
        with torch.no_grad(), self._memory.forgetting(self._root):
            for arrays in inputs or self._inputs:
                before = _arrays(read(self._root, names))
                try:
                    outputs = _arrays(self._call(as_tensors(arrays)))
                except (RuntimeError, IndexError, ValueError, AssertionError):
                    break
                steps.append(Step(arrays, before, _arrays(read(self._root, names)), outputs))
        return steps

    def carried(self, changed: Collection[str]) -> tuple[list[str], bool]:
        """Those of the `changed` tensors that later calls read, and whether that shows in their results.

        The others are mere notes and tables.
        """
        pairs = [(step, new) for step in self.in_a_row(changed)[1:] for new in self.in_a_row(changed, [step.inputs])]
        if not all(_same(step.outputs, new.outputs) for step, new in pairs):
            return sorted(changed), True
        return sorted(x for x in changed if any(not _same({x: one.after[x]}, new.after) for one, new in pairs)), False

    def are_explained_by(self, names: Collection[str]) -> bool:
        """Whether a module that is handed these tensors does what it does after the calls that led to them."""
        for step in self.in_a_row(names)[1:]:
            with (
                torch.no_grad(),
                self._memory.forgetting(self._root),
                holding(self._root, as_tensors(step.before)) as now,
            ):
                outputs, after = _arrays(self._call(as_tensors(step.inputs))), _arrays(now())
            if not (_same(outputs, step.outputs) and _same(after, step.after)):
                return False
        return True

    def counters(self, numbers: Collection[str]) -> list[str]:
        """Those of the `numbers` that count its calls, and make a much later call do something else."""
        seen = []
        with torch.no_grad(), self._memory.forgetting(self._root):
            for arrays in self._inputs[: len(self.in_a_row(()))]:
                self._call(as_tensors(arrays))
                seen.append(held_numbers(self._root))
        counting = (name for name in numbers if "[" not in name and len({each.get(name) for each in seen[-3:]}) == 3)
        return sorted(filter(self._matters_late, counting))

    def _matters_late(self, counter: str) -> bool:
        with restored_afterwards(self._root):
            _table(self._root, counter)[counter.rpartition(".")[2]] = _LATE_CALL - CALLS // 2
            late = self.in_a_row(())
        pairs = zip_longest(late, self.in_a_row(()))
        return not all(one and other and _same(one.outputs, other.outputs) for one, other in pairs)

    def following(self, names: Collection[str], sample: Arrays, grown: Arrays) -> list[tuple[str, int]]:
        """The axes of the state that take the size of the one axis along which `grown` is larger than `sample`."""
        pairs = (zip(sample[name].shape, grown[name].shape, strict=True) for name in sample)
        sizes = next((pair for each in pairs for pair in each if pair[0] != pair[1]), None)
        steps = [*self.in_a_row(names, [sample]), *self.in_a_row(names, [grown])]
        shapes = {name: zip(*(step.after[name].shape for step in steps), strict=False) for name in names}
        return [(name, index) for name in names for index, pair in enumerate(shapes[name]) if pair == sizes]


def _shuffled(array: Array, turn: int) -> Array:
    """Other values for each call."""
    if array.dtype.kind != "f":
        return np.roll(array, turn)
    if not array.any():
        return np.random.default_rng(turn).random(array.shape).astype(array.dtype)
    scale = np.float32(1 - turn * 3 % CALLS / (2 * CALLS))  # down and up again, or a running minimum would not show
    return np.roll(array, turn) * scale


def _arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.detach().numpy().copy() for name, tensor in tensors.items()}


def _same(first: Mapping[str, Array], second: Mapping[str, Array]) -> bool:
    return all(
        name in second and each.shape == second[name].shape and np.allclose(each, second[name], 1e-5, 1e-7, True)
        for name, each in first.items()
    )
