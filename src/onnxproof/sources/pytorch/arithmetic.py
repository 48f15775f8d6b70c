"""Other arithmetic for a float32 model, to see how far rounding moves its results: wider, perturbed or narrower."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxproof.sources.pytorch.private_api import DispatchMode, writes_in_place

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.addmm.default)
_BLOCK_ELEMENTS = 1 << 19
_MARK = "_onnxproof_perturbed"
# Libraries round these differently, and a position then multiplies the difference, as in rotary frequencies.
_ROUNDED_DIFFERENTLY = (torch.ops.aten.pow, torch.ops.aten.exp)
_ROUNDED_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
_FLOAT32_MANTISSA_BITS = 23


@contextmanager
def in_float64() -> Iterator[None]:
    """Run in float64, one operation at a time, so that no float64 copy of the model is held."""
    with _WidenEarly(), _Widen():
        yield


class _WidenEarly(TorchFunctionMode):
    """Widens the arguments of functions that compare their types before they reach the dispatcher."""

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("conv", "lstm", "gru", "rnn")) and any(map(_has_float64, args)):
            args = _cast(args, torch.float32, torch.float64)
        return func(*args, **(kwargs or {}))


class _Widen(DispatchMode):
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
        if writes_in_place(func) and getattr(args[0], "dtype", None) == torch.float32:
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


def perturbed(root: torch.nn.Module, draw: int) -> AbstractContextManager[None]:
    """Change the last bit of every module's output at random."""
    return _applied(root, _Jitter(draw))


def rounded(root: torch.nn.Module, bits: int, draw: int) -> AbstractContextManager[None]:
    """Round each product's operands and each module's output to `bits` of mantissa, as half precision does.

    The range stays float32's, so that nothing overflows.
    """
    return _applied(root, _Rounding(bits, draw))


@contextmanager
def _applied(root: torch.nn.Module, mode: "_Jitter | _Rounding") -> Iterator[None]:
    with ExitStack() as stack:
        for module in root.modules():
            stack.enter_context(module.register_forward_hook(lambda module, inputs, output: mode.apply(output)))
        with mode:
            yield


class _Jitter(DispatchMode):
    def __init__(self, draw: int) -> None:
        self._generator = torch.Generator().manual_seed(draw)

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.apply(result) if func.overloadpacket in _ROUNDED_DIFFERENTLY else result

    def apply(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.apply, value))
        # A container that only hands on its child's output does no rounding of its own.
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32 or hasattr(value, _MARK):
            return value
        steps = torch.randint(-1, 2, value.shape, generator=self._generator, dtype=torch.int8)
        moved = torch.addcmul(value, value, steps.float(), value=torch.finfo(torch.float32).eps)
        result = torch.where(moved.isfinite(), moved, value)
        setattr(result, _MARK, True)
        return result


class _Rounding(DispatchMode):
    def __init__(self, bits: int, draw: int) -> None:
        self._unit = 1 << (_FLOAT32_MANTISSA_BITS - bits)
        self._scale = 0.87**draw  # moves the grid, so that each draw rounds every value another way

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _ROUNDED_PRODUCTS:
            args = self.apply(tuple(args))
        return func(*args, **(kwargs or {}))

    def apply(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.apply, value))
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return value
        moved = value * self._scale
        moved.view(torch.int32).add_(self._unit // 2).bitwise_and_(-self._unit)
        moved /= self._scale
        # The lowest float of a mask rounds to infinity.
        return moved if moved.sum().isfinite() else torch.where(moved.isfinite(), moved, value)
