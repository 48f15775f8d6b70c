"""Finds the stacks of layers that repeat, from the model's structure."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from onnxproof.exporters.torch.repeat import Stack
from onnxproof.sources.pytorch.private_api import attributes_of, hook_counts, tables_of

_IDLE_IN_EVAL = ("drop", "stochastic")  # their rates often grow with depth


def find_stacks(module: torch.nn.Module, path: str = "", config: Any = None) -> Iterator[Stack]:
    config = getattr(module, "config", config)
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential) and (stack := _as_stack(module, path, config)):
        yield stack
        return
    for name, child in module.named_children():
        yield from find_stacks(child, f"{path}.{name}" if path else name, config)


@contextmanager
def shortened(root: torch.nn.Module, stacks: Sequence[Stack]) -> Iterator[None]:
    """The model with only the layers that are traced: the first ones, so that indices and config entries hold."""
    tables = [tables_of(root.get_submodule(stack.path))[1] for stack in stacks]
    whole = [dict(table) for table in tables]
    for stack, table in zip(stacks, tables, strict=True):
        for index in range(stack.traced, stack.length):
            del table[str(index)]
    try:
        yield
    finally:
        for table, layers in zip(tables, whole, strict=True):
            table.update(layers)


def _as_stack(container: torch.nn.Module, path: str, config: Any) -> Stack | None:
    layers = list(container.children())
    count = len(layers)
    numbered = list(tables_of(container)[1]) == [str(index) for index in range(count)]
    own_weights = len(list(container.parameters())) == sum(len(list(layer.parameters())) for layer in layers)
    if not (numbered and own_weights and all(list(layer.children()) and list(layer.parameters()) for layer in layers)):
        return None
    kinds = _kinds(layers, config)
    options = []
    for period in range(1, count // 2 + 1):
        head = max([1] + [index + 1 for index in range(count - period) if kinds[index] != kinds[index + period]])
        # Two periods are traced: the second shows what one period hands to the next.
        traced = head + 2 * period + (count - head) % period
        if traced < count:
            options.append(Stack(path, count, head, period, traced))
    return min(options, key=lambda stack: stack.traced, default=None)


def _kinds(layers: list[torch.nn.Module], config: Any) -> list[object]:
    """For each layer, its classes, shapes, settings and entries in the config's lists: equal if they compute alike."""
    facts = [dict(_facts(layer)) for layer in layers]
    for key in set.intersection(*map(set, facts)) if facts else ():
        values = [each[key] for each in facts]
        if type(values[0]) is int and values == [values[0] + index for index in range(len(layers))] and _is_index(key):
            for each in facts:
                del each[key]
    settings = vars(config).values() if config is not None else ()
    per_layer = [value for value in settings if isinstance(value, list | tuple) and len(value) == len(layers)]
    return [(each, [values[index] for values in per_layer]) for index, each in enumerate(facts)]


def _is_index(key: str) -> bool:
    return any(word in key.rpartition(":")[2] for word in ("idx", "index", "layer", "block"))


def _facts(layer: torch.nn.Module) -> Iterator[tuple[str, object]]:
    for path, module in layer.named_modules(remove_duplicate=False):
        if any(word in type(module).__name__.lower() for word in _IDLE_IN_EVAL) or type(module) is torch.nn.Identity:
            continue
        yield path, (type(module).__qualname__, hook_counts(module))
        for name, value in attributes_of(module).items():
            if not any(word in name for word in _IDLE_IN_EVAL):
                yield f"{path}:{name}", _comparable(value)


def _comparable(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return getattr(value, "__func__", value)  # anything else must be the same object, or say that it is equal
