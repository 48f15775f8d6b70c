"""Breaks a module's ties in other ways. PyTorch promises no order among equal values in `topk` or `sort`."""

from collections.abc import Sequence
from typing import Any

import torch

from onnxproof.sources.pytorch.private_api import DispatchMode

_aten = torch.ops.aten
_TIED = 16 * torch.finfo(torch.float32).eps  # rounding decides between values that are this close


class OtherTies(DispatchMode):
    """Each value takes the place of the one before it among its equals. `sorted` tells whether the module sorts."""

    sorted = False

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (sorting := _unstable_sorting(func, args, kwargs)) is None:
            return result
        axis, descending = sorting
        self.sorted = True
        if not (result[1].ndim and result[1].numel()):
            return result
        indices = _rotated(args[0].movedim(axis, -1), result[1].movedim(axis, -1), descending).movedim(-1, axis)
        return args[0].gather(axis, indices).contiguous(), indices.contiguous()


class TiesInOrder(DispatchMode):
    """Of equal values the first comes first, as ONNX prescribes. In a `widened` run, what ties in float32 does too."""

    def __init__(self, *, widened: bool) -> None:
        super().__init__()
        self._widened = widened

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (sorting := _unstable_sorting(func, args, kwargs)) is None or not result[1].ndim:
            return result
        axis, descending = sorting
        values = args[0].float().double() if self._widened and args[0].dtype == torch.float64 else args[0]
        ranked = values.sort(dim=axis, descending=descending, stable=True)
        return tuple(each.narrow(axis, 0, result[1].shape[axis]).contiguous() for each in ranked)


def _unstable_sorting(func: Any, args: Sequence[Any], kwargs: Any) -> list[Any] | None:
    """Its axis, and whether it descends. None for any other operator."""
    if func is _aten.topk.default:
        return _given(args[2:], [-1, True])
    if func is _aten.sort.default:
        return _given(args[1:], [-1, False])
    if func is _aten.sort.stable and not kwargs["stable"]:
        return [kwargs.get("dim", -1), kwargs.get("descending", False)]
    return None


def _given(arguments: Sequence[Any], defaults: list[Any]) -> list[Any]:
    return [*arguments, *defaults[len(arguments) :]][: len(defaults)]


def _rotated(values: torch.Tensor, kept: torch.Tensor, descending: bool) -> torch.Tensor:
    """The indices `kept`, each replaced by the next one of the same value. That may be one that was not kept."""
    count = kept.shape[-1]
    places = torch.arange(values.shape[-1]).expand(values.shape)
    ranks = torch.full(values.shape, count).scatter(-1, kept, places[..., :count])
    order = ranks.argsort(dim=-1, stable=True)
    ranked, by_value = values.gather(-1, order).sort(dim=-1, descending=descending, stable=True)
    order = order.gather(-1, by_value)
    tied = torch.isclose(ranked[..., 1:], ranked[..., :-1], rtol=_TIED if ranked.is_floating_point() else 0, atol=0)
    edge = tied.new_zeros((*tied.shape[:-1], 1))
    starts = torch.where(torch.cat([edge, tied], -1), 0, places).cummax(-1).values
    following = order.gather(-1, torch.where(torch.cat([tied, edge], -1), places + 1, starts))
    return torch.empty_like(order).scatter(-1, order, following).gather(-1, kept)
