"""The first layers of a model, which stand in for all of them on an input that is too long for a whole run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_MAIN_STACK_SHARE = 0.9


class _StopError(Exception):
    """Ends a run at a layer, with its output."""

    def __init__(self, output: Any) -> None:
        self.output: torch.Tensor = output[0] if isinstance(output, tuple | list) else output


@dataclass(frozen=True)
class FirstLayers:
    """The first `count` layers of a stack, among which is one of each kind."""

    stack: torch.nn.ModuleList
    count: int

    @property
    def share(self) -> float:
        return self.count / len(self.stack)

    def output(self, run: Callable[[], object]) -> torch.Tensor:
        """What the last of them gives during `run`, which goes no further."""

        def stop(module: object, inputs: object, output: object) -> None:
            raise _StopError(output)

        try:
            with self.stack[self.count - 1].register_forward_hook(stop):
                run()
        except _StopError as stopped:
            return stopped.output
        raise RuntimeError("the model does not call its layers as modules")


def find_first_layers(network: torch.nn.Module, config: Any) -> FirstLayers | None:
    """None unless one stack has nearly all layers: with two, the first layers of one say nothing of the other."""
    lists = {name: each for name, each in network.named_modules() if isinstance(each, torch.nn.ModuleList)}
    outermost = [each for name, each in lists.items() if not any(name.startswith(f"{other}.") for other in lists)]
    stack = max(outermost, key=_size, default=None)
    if stack is None or _size(stack) <= _MAIN_STACK_SHARE * sum(map(_size, outermost)):
        return None
    # Such lists as `layer_types` and `no_rope_layers` say how each layer differs.
    by_layer = [each for each in config.to_dict().values() if isinstance(each, list) and len(each) == len(stack)]
    kinds = [(type(layer), *(str(each[index]) for each in by_layer)) for index, layer in enumerate(stack)]
    count = 1 + max(map(kinds.index, kinds))
    return FirstLayers(stack, count) if count < len(stack) else None


def _size(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
