"""What a module remembers of a call, and making it forget, since no case may depend on another."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from onnxproof.sources.pytorch.private_api import attributes_of, private_attributes_of, tables_of

_SMALL = 1 << 14
_MUTABLE = (list, deque, dict, defaultdict, OrderedDict)
_DEEPEST_CONTAINER = 3


@contextmanager
def restored_afterwards(root: torch.nn.Module) -> Iterator[None]:
    """Put back every module's attributes, buffers and children, such as those of dynamic rotary scaling."""
    saved = [(module, dict(vars(module)), [dict(x.items()) for x in tables_of(module)]) for module in root.modules()]
    containers = [(each, each.copy()) for _, each in _held(root) if type(each) in _MUTABLE]
    try:
        yield
    finally:
        for container, content in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for module, attributes, contents in saved:
            current, private = vars(module), private_attributes_of(module)
            # Private flags alone are left: they hold such things as the note that hooks were installed.
            keeps_data = any(_is_data(value) and value is not attributes.get(name) for name, value in private.items())
            own = {name for name in (*current, *attributes) if keeps_data or not name.startswith("_")}
            for name in own - attributes.keys():
                del current[name]
            current.update({name: value for name, value in attributes.items() if name in own})
            for table, content in zip(tables_of(module), contents, strict=True):
                if isinstance(table, dict):  # TorchScript's tables keep their keys
                    table.clear()
                for name, value in content.items():
                    table[name] = value


@contextmanager
def values_restored(root: torch.nn.Module, *, with_weights: bool) -> Iterator[None]:
    """Undo writes in place. The weights are shared with the reference, and with the caller's module."""
    tensors = [*_held_tensors(root).values(), *(root.parameters() if with_weights else ())]
    copies = [each.detach().clone() for each in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            if not _same(tensor.detach(), copy):
                tensor.detach().resize_as_(copy).copy_(copy)


class Memory:
    """Undoes calls. `changed` names the buffers and tensor attributes that any of them replaced or wrote to.

    `reassigned` names the plain numbers and flags that one changed.
    """

    def __init__(self) -> None:
        self.changed: set[str] = set()
        self.reassigned: set[str] = set()
        self._has_seen_a_call = False

    @staticmethod
    def names_in(root: torch.nn.Module) -> set[str]:
        return {name for name, value in _attributes(root) if _is_tensor(value)}

    @contextmanager
    def forgetting(self, root: torch.nn.Module) -> Iterator[None]:
        held = _held_tensors(root)
        # Large ones are nearly always constant tables, and copying them for every call would be slow.
        watched = (name for name, each in held.items() if each.numel() <= _SMALL or self._is_suspect(name))
        copies = {name: held[name].clone() for name in watched}
        numbers = {} if self._has_seen_a_call else held_numbers(root)
        with restored_afterwards(root):
            try:
                yield
                self._has_seen_a_call = True
            finally:
                self.changed |= {name for name, each in _held_tensors(root).items() if each is not held.get(name)}
                if numbers:
                    self.reassigned |= {name for name, _ in held_numbers(root).items() - numbers.items()}
                for name, copy in copies.items():
                    if not _same(held[name], copy):
                        self.changed.add(name)
                        held[name].detach().resize_as_(copy).copy_(copy)

    def _is_suspect(self, name: str) -> bool:
        return name in self.changed or not self._has_seen_a_call


def _is_data(value: object) -> bool:
    return isinstance(value, torch.Tensor | int | float | tuple | list) and not isinstance(value, bool)


def _attributes(root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in root.named_modules():
        for name, value in (private_attributes_of(module) | attributes_of(module)).items():
            yield f"{prefix}.{name}".lstrip("."), value


def _held(root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Every attribute, and what its containers hold, such as `hidden[0]`."""
    level = list(_attributes(root))
    for _ in range(_DEEPEST_CONTAINER + 1):
        yield from level
        level = [
            (f"{name}[{key}]", item)
            for name, value in level
            if type(value) in _MUTABLE or isinstance(value, tuple)
            for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
        ]


def _is_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta


def _held_tensors(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: value for name, value in _held(root) if _is_tensor(value)}


def held_numbers(root: torch.nn.Module) -> dict[str, float]:
    return {name: value for name, value in _held(root) if isinstance(value, int | float)}


def _same(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    return torch.equal(tensor, copy) or (tensor.shape == copy.shape and torch.allclose(tensor, copy, 0, 0, True))
