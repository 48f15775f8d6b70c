"""Runs a float32 model with the mantissa of a half type, and with float32's range, so that nothing overflows."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
_FLOAT32_MANTISSA_BITS = 23


@contextmanager
def rounded(root: torch.nn.Module, bits: int, draw: int) -> Iterator[None]:
    """Rounds the operands of each product, weights among them, and each module's result, as half precision does."""
    rounding = _Rounding(bits, draw)
    with ExitStack() as stack:
        for module in root.modules():
            stack.enter_context(module.register_forward_hook(lambda module, inputs, output: rounding.apply(output)))
        with rounding:
            yield


class _Rounding(TorchDispatchMode):
    def __init__(self, bits: int, draw: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._unit = 1 << (_FLOAT32_MANTISSA_BITS - bits)
        self._scale = 0.87**draw  # moves the grid, so that each draw rounds every value another way

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _PRODUCTS:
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
