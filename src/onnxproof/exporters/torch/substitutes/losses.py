"""Losses with options that the translator ignores."""

from typing import Any

import torch
from torch import Tensor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """With smoothed labels, or with probabilities as targets."""
    if not (label_smoothing or target.is_floating_point()) or (size_average, reduce) != (None, None):
        return NotImplemented
    axis = min(1, input.ndim - 1)
    scores, classes = input.log_softmax(axis).movedim(axis, -1), input.shape[axis]
    weight = scores.new_ones(classes) if weight is None else weight
    if target.is_floating_point():
        shares, counted = target.movedim(axis, -1), torch.ones_like(scores[..., 0])
        counts = counted
    else:
        shares, counted = (target[..., None] == torch.arange(classes)).to(scores.dtype), target != ignore_index
        counts = (shares * weight).sum(-1) * counted
    losses = -((shares * (1 - label_smoothing) + label_smoothing / classes) * weight * scores).sum(-1) * counted
    return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)
