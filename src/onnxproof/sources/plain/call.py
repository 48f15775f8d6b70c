"""Calls any PyTorch module with named tensors, however its arguments and results are nested."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch

from onnxproof.core.case import Arrays
from onnxproof.core.errors import explained
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal


class Slot(str):
    """The name of a tensor, in its place among the arguments."""


@dataclass(frozen=True)
class ModuleCall:
    """Arguments by name, with a Slot for each tensor. Those in `positional` are passed in that order."""

    arguments: Mapping[str, Any]
    positional: tuple[str, ...] = ()

    def make(self, module: torch.nn.Module, inputs: Tensors) -> Any:
        def fill(name: str, leaf: Any) -> Any:
            return inputs.get(leaf) if isinstance(leaf, Slot) else leaf

        filled = with_leaves("", self.arguments, fill)
        keywords = {name: value for name, value in filled.items() if name not in self.positional}
        # The fused kernels of nn.Transformer have no ONNX form, and leave other values under padding.
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return module(*(filled[name] for name in self.positional), **keywords)
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)


def positional_names(module: torch.nn.Module, count: int) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return tuple(names[index] if index < len(names) else f"input_{index}" for index in range(count))


def takes_keywords(module: torch.nn.Module, names: Sequence[str]) -> bool:
    """Whether `forward` knows any of the names. A graph's inputs may have others, as `input` for `forward(x)`."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # TorchScript
        return True
    return any(each.kind is each.VAR_KEYWORD or each.name in names for each in parameters)


class CalledModule(TorchOriginal):
    """A module as an original that is called as `call` says.

    A result without names gets `output_names`, in order. `named_result` says which kind the last one was.
    """

    def __init__(self, module: torch.nn.Module, call: ModuleCall, output_names: Sequence[str] = ()) -> None:
        super().__init__(module)
        self._called, self._call, self._output_names = module, call, output_names
        self.named_result = False

    def forward(self, inputs: Tensors) -> Tensors:
        result = self._call.make(self._called, inputs)
        tensors = {path: leaf for path, leaf in leaves("", result) if isinstance(leaf, torch.Tensor)}
        self.named_result = named_fields(result) is not None
        if self.named_result:
            return tensors
        by_place = [f"output_{path}" if path else "output" for path in tensors]
        return dict(zip([*self._output_names, *by_place[len(self._output_names) :]], tensors.values(), strict=False))

    def try_sample(self, what: str, arrays: Arrays, advice: str) -> Tensors:
        shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in arrays.items())
        with explained(f"{type(self._called).__name__} rejects {what} ({shapes})", advice):
            return self.try_inputs(arrays)


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else None


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What tuples, lists, mappings and dataclasses hold, under dotted names such as `state.0`."""
    children = _children(value)
    if children is None:
        yield name, value
    else:
        for key, child in children.items():
            yield from leaves(_dotted(name, key), child)


def with_leaves(name: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    """The same nesting in new containers, each leaf replaced by `change(name, leaf)`."""
    children = _children(value)
    if children is None:
        return change(name, value)
    changed = {key: with_leaves(_dotted(name, key), child, change) for key, child in children.items()}
    if is_dataclass(value):
        rebuilt = copy.copy(value)
        for key, child in changed.items():
            object.__setattr__(rebuilt, key, child)  # it may be frozen
        return rebuilt
    if isinstance(value, Mapping):
        return changed
    return type(value)(**changed) if hasattr(value, "_fields") else type(value)(changed.values())


def _children(value: Any) -> Mapping[Any, Any] | None:
    fields = named_fields(value)
    return dict(enumerate(value)) if fields is None and isinstance(value, list | tuple) else fields


def _dotted(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)
