"""Runs a float32 model in float64, one operation at a time, so that no float64 copy of it is held."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.addmm.default)
_BLOCK_ELEMENTS = 1 << 19


@contextmanager
def in_float64() -> Iterator[None]:
    with _WidenEarly(), _Widen():  # type: ignore[no-untyped-call]
        yield


class _WidenEarly(TorchFunctionMode):
    """These compare their arguments' types before they reach the dispatcher."""

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("conv", "lstm", "gru", "rnn")) and any(map(_has_float64, args)):
            args = _cast(args, torch.float32, torch.float64)
        return func(*args, **(kwargs or {}))


class _Widen(TorchDispatchMode):
    """Whatever touches an activation is computed in float64.

    What is computed from integers alone stays in float32. Position buckets, for one, are defined by float32
    rounding, and would fall differently in float64.
    """

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is _aten.embedding.default:
            return func(*args, **kwargs).double()
        if func in _PRODUCTS and args[-1].dtype == torch.float32 and not kwargs:
            return _product_in_blocks(*args)
        if not any(map(_has_float64, args)):
            return func(*args, **kwargs)
        if func._schema.is_mutable and getattr(args[0], "dtype", None) == torch.float32:
            return func(*_cast(args, torch.float64, torch.float32), **kwargs)
        if kwargs.get("dtype") == torch.float32:
            kwargs["dtype"] = torch.float64
        widened = {name: _cast(value, torch.float32, torch.float64) for name, value in kwargs.items()}
        return func(*_cast(args, torch.float32, torch.float64), **widened)


def _product_in_blocks(*operands: torch.Tensor) -> torch.Tensor:
    *bias, left, weight = operands
    left, columns = left.double(), max(_BLOCK_ELEMENTS // max(weight.shape[0], 1), 1)
    product = torch.cat([left @ block.double() for block in weight.split(columns, dim=1)], dim=1)
    return product + bias[0] if bias else product


def _has_float64(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_float64, value))
    return isinstance(value, torch.Tensor) and value.dtype == torch.float64


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        rebuild: Callable[..., Any] = type(value)
        return rebuild([_cast(item, source, target) for item in value])
    return value.to(target) if isinstance(value, torch.Tensor) and value.dtype == source else value
