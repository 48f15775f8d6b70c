"""What a module remembers of a call, and making it forget, since no case may depend on another."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from onnxproof.sources.pytorch.private_api import attributes_of, tables_of

_SMALL = 1 << 14


@contextmanager
def restored_afterwards(root: torch.nn.Module) -> Iterator[None]:
    """Put back every module's public attributes, buffers and children, such as those of dynamic rotary scaling."""
    saved = [(module, dict(vars(module)), [dict(x.items()) for x in tables_of(module)]) for module in root.modules()]
    try:
        yield
    finally:
        for module, attributes, contents in saved:
            current = vars(module)
            # Private attributes are left: they hold such things as the note that hooks were installed.
            for name in [name for name in current if name not in attributes and not name.startswith("_")]:
                del current[name]
            current.update({name: value for name, value in attributes.items() if not name.startswith("_")})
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
        return set(_held_tensors(root))

    @contextmanager
    def forgetting(self, root: torch.nn.Module) -> Iterator[None]:
        held = _held_tensors(root)
        # Large ones are nearly always constant tables, and copying them for every call would be slow.
        watched = (name for name, each in held.items() if each.numel() <= _SMALL or self._is_suspect(name))
        copies = {name: held[name].clone() for name in watched}
        numbers = {} if self._has_seen_a_call else _held_numbers(root)
        with restored_afterwards(root):
            try:
                yield
                self._has_seen_a_call = True
            finally:
                self.changed |= {name for name, each in _held_tensors(root).items() if each is not held.get(name)}
                if numbers:
                    self.reassigned |= {name for name, _ in _held_numbers(root).items() - numbers.items()}
                for name, copy in copies.items():
                    if not _same(held[name], copy):
                        self.changed.add(name)
                        held[name].detach().resize_as_(copy).copy_(copy)

    def _is_suspect(self, name: str) -> bool:
        return name in self.changed or not self._has_seen_a_call


def _held_tensors(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in root.named_modules()
        for name, value in attributes_of(module).items()
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    }


def _held_numbers(root: torch.nn.Module) -> dict[str, float]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in root.named_modules()
        for name, value in attributes_of(module).items()
        if isinstance(value, int | float)
    }


def _same(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    return torch.equal(tensor, copy) or (tensor.shape == copy.shape and torch.allclose(tensor, copy, 0, 0, True))
