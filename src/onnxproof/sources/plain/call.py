"""How a module is called: which arguments are inputs of the graph, and which are constants."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onnxproof.sources.plain.nesting import with_leaves
from onnxproof.sources.pytorch.original import Tensors


class Slot(str):
    """The name of a tensor, in its place among the arguments."""


@dataclass(frozen=True)
class Call:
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
    """A graph's inputs may have been named at export, as `input` for `forward(x)`. Those go in order."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # TorchScript
        return True
    return any(each.kind is each.VAR_KEYWORD or each.name in names for each in parameters)
