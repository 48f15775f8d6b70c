"""How a float32 module computes: what a run costs, using the processor well, and other arithmetic.

Wider, perturbed and narrower arithmetic show how far rounding moves its results.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from math import hypot
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxproof.sources.pytorch.private_api import FOURIER_TRANSFORMS, DispatchMode, aten, writes_in_place

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.addmm.default)
_BLOCK_ELEMENTS = 1 << 19
_MARK = "_onnxproof_perturbed"
# Libraries round these differently, and a position then multiplies the difference, as in rotary frequencies.
_ROUNDED_DIFFERENTLY = (torch.ops.aten.pow, torch.ops.aten.exp)
_ROUNDED_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
# ONNX Runtime's error in a transform of length n, if that is no power of two, is 0.8 to 1.4 times n epsilons (measured
# from 3 to 16,000). It is known, so a quarter of it is noise enough: a limit is a multiple of the noise.
_FOURIER_EPSILONS_PER_POINT = 0.25
_FLOAT32_MANTISSA_BITS = 23
_WORK_PER_MODULE_CALL = 2e6  # Python's overhead, in the operations that would take as long
_WORK_PER_WEIGHT_READ = 16  # even a single token must fetch every weight from memory
_LARGE_WEIGHT = 1 << 22
_BLOCK = 64
_ROWS_THAT_GAIN = range(2, 384)
_held_back: list[int] = []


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
    """Change the last bit of every module's output at random, and blur Fourier transforms as runtimes do."""
    return _applied(root, _Jitter(draw))


def rounded(root: torch.nn.Module, bits: int, draw: int) -> AbstractContextManager[None]:
    """Round each product's operands and each module's output to `bits` of mantissa, as half precision does.

    The range stays float32's, so that nothing overflows.
    """
    return _applied(root, _Rounding(bits, draw))


@contextmanager
def _applied(root: torch.nn.Module, mode: "_Jitter | _Rounding") -> Iterator[None]:
    with ExitStack() as stack:
        for module in (each for each in root.modules() if not isinstance(each, torch.jit.ScriptModule)):  # no hooks
            stack.enter_context(module.register_forward_hook(lambda module, inputs, output: mode.apply(output)))
        with mode:
            yield


class _Jitter(DispatchMode):
    def __init__(self, draw: int) -> None:
        self._generator = torch.Generator().manual_seed(draw)
        self._transforms = set(map(aten, FOURIER_TRANSFORMS))

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._transforms and result.dtype in (torch.float32, torch.complex64):
            return self._blurred(args[0], result, args[1])
        return self.apply(result) if func.overloadpacket in _ROUNDED_DIFFERENTLY else result

    def _blurred(self, source: torch.Tensor, result: torch.Tensor, axes: list[int]) -> torch.Tensor:
        """Bluestein's algorithm turns by angles of up to pi times n. Their rounding spreads over the whole result."""
        lengths = (max(source.shape[axis], result.shape[axis]) for axis in axes)
        points = hypot(*(length for length in lengths if length.bit_count() > 1))
        sizes = result.abs().square()
        reach = (sizes + sizes.mean(axes, keepdim=True)).div(2).sqrt().nan_to_num(0, 0)
        noise = torch.randn(result.shape, generator=self._generator, dtype=result.dtype)
        return result.add_(noise * reach, alpha=points * _FOURIER_EPSILONS_PER_POINT * torch.finfo(torch.float32).eps)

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


@contextmanager
def counted_work(root: torch.nn.Module) -> Iterator[Counter[str]]:
    """Operations by module name, for the modules that multiply by a weight."""
    work: Counter[str] = Counter()
    with ExitStack() as stack:
        for name, module in root.named_modules():
            weight = getattr(module, "weight", None)
            if isinstance(weight, torch.Tensor) and weight.ndim > 1 and not isinstance(module, torch.nn.Embedding):
                stack.enter_context(module.register_forward_hook(partial(_count, work, name, weight.shape)))
        yield work


def _count(work: Counter[str], name: str, weight: torch.Size, module: object, inputs: object, output: object) -> None:
    if isinstance(output, torch.Tensor) and output.ndim > 1:
        channels = output.shape[-1] if len(weight) == 2 else output.shape[1]
        work[name] += 2 * output.numel() * weight.numel() // max(channels, 1)


def call_work(root: torch.nn.Module) -> float:
    """What a call costs whatever its input, in operations."""
    weights = sum(parameter.numel() for parameter in root.parameters())
    return _WORK_PER_MODULE_CALL * sum(1 for _ in root.modules()) + _WORK_PER_WEIGHT_READ * weights


@contextmanager
def in_blocks(root: torch.nn.Module) -> Iterator[None]:
    """Multiply by large matrices in blocks that fit the processor's cache.

    PyTorch's own product first copies the whole matrix, which on a few rows takes as long as the arithmetic. Each
    result is the same sum, by the same float32 kernel.
    """
    layers = [module for module in root.modules() if _is_large_and_plain(module)]
    for layer in layers:
        layer.forward = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_large_and_plain(module: torch.nn.Module) -> bool:
    if type(module) is not torch.nn.Linear or "forward" in vars(module):
        return False
    weight = module.weight
    return type(weight) is torch.nn.Parameter and weight.numel() >= _LARGE_WEIGHT and weight.is_contiguous()


def _linear(layer: torch.nn.Module, input: torch.Tensor) -> torch.Tensor:
    assert isinstance(layer, torch.nn.Linear)
    weight = layer.weight
    plain = not input.is_nested and not torch.is_autocast_enabled("cpu")
    fits = plain and input.shape[-1:] == weight.shape[1:] and len(weight) >= _BLOCK
    if not fits or input.numel() // weight.shape[1] not in _ROWS_THAT_GAIN:
        return torch.nn.Linear.forward(layer, input)
    rows = input.reshape(-1, weight.shape[1]).contiguous()
    whole = len(weight) - len(weight) % _BLOCK
    blocks = weight[:whole].unflatten(0, (-1, _BLOCK))
    product = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1)
    if whole < len(weight):
        product = torch.cat([product, rows @ weight[whole:].T], dim=1)
    product = product if layer.bias is None else product + layer.bias
    return product.reshape(*input.shape[:-1], len(weight))


def stay_forkable() -> None:
    """Use one thread for now, since OpenMP's thread pool does not survive a fork."""
    _held_back.append(torch.get_num_threads())
    torch.set_num_threads(1)


def use_all_threads() -> None:
    """Undo `stay_forkable`, if it was called."""
    if _held_back:
        torch.set_num_threads(_held_back.pop())
