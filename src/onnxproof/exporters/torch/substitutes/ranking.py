"""Functions of the order of values, which ONNX gives only through `TopK`."""

from typing import Any

import torch
from torch import Tensor

_REACH, _ROUNDS = 16, 7  # which span 2 ** 28 values


def cummax(input: Tensor, dim: int) -> Any:
    return torch.return_types.cummax(_running_best(input, dim, descending=False))


def cummin(input: Tensor, dim: int) -> Any:
    return torch.return_types.cummin(_running_best(input, dim, descending=True))


def _running_best(input: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The running maximum of the ranks. Each round looks further back, to places that hold a maximum already."""
    order = input.movedim(dim, -1).sort(descending=descending, stable=True).indices
    ranks, places = order.argsort(), torch.arange(input.shape[dim])[:, None]
    for step in (_REACH**power for power in range(_ROUNDS)):
        ranks = ranks[..., (places - torch.arange(0, _REACH * step, step)).clamp(min=0)].amax(-1)
    indices = order.gather(-1, ranks).movedim(-1, dim)
    return input.gather(dim, indices), indices


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    ranked = (each.index_select(dim, torch.full((1,), k - 1, dtype=torch.long)) for each in input.sort(dim))
    values, indices = (each if keepdim else each.squeeze(dim) for each in ranked)
    return torch.return_types.kthvalue((values, indices))


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(input.flatten(), 0).values
    values, indices = kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim)
    if input.is_floating_point():
        values = values.masked_fill(input.isnan().any(dim, keepdim), torch.nan)
    return torch.return_types.median((values, indices))


def quantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Any:
    if interpolation != "linear" or (dim is None and keepdim):
        return NotImplemented
    values = input.flatten() if dim is None else input.movedim(dim, -1)
    shares = torch.as_tensor(q, dtype=input.dtype)
    ranks, ranked = shares.reshape(-1) * (values.shape[-1] - 1), values.sort().values
    below, above = (ranked.index_select(-1, each.long()) for each in (ranks.floor(), ranks.ceil()))
    result = (
        below.lerp(above, ranks - ranks.floor()).masked_fill(values.isnan().any(-1, True), torch.nan).movedim(-1, 0)
    )
    result = result.unsqueeze(dim % input.ndim + 1) if keepdim and dim is not None else result
    return result if shares.ndim else result[0]


def searchsorted(
    sorted_sequence: Tensor, input: Tensor, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    """By counting, which compares every value with the whole sequence."""
    sequence = sorted_sequence if sorted_sequence.ndim == 1 else sorted_sequence[..., None, :]
    values = torch.as_tensor(input)[..., None]
    before = sequence <= values if right or side == "right" else sequence < values
    return before.sum(-1).to(torch.int32 if out_int32 else torch.int64)
