"""Tensors inside tuples, lists, mappings and dataclasses, under dotted names such as `state.0`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else None


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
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
