"""Changes the last bit of every module's output at random: a second way to see how far rounding moves a result."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MARK = "_onnxproof_perturbed"
# Libraries round these differently, and a position then multiplies the difference, as in rotary frequencies.
_ROUNDED_DIFFERENTLY = (torch.ops.aten.pow, torch.ops.aten.exp)


@contextmanager
def perturbed(root: torch.nn.Module, draw: int) -> Iterator[None]:
    jitter = _Jitter(draw)
    with ExitStack() as stack:
        for module in root.modules():
            stack.enter_context(module.register_forward_hook(lambda module, inputs, output: jitter.apply(output)))
        with jitter:
            yield


class _Jitter(TorchDispatchMode):
    def __init__(self, draw: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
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
