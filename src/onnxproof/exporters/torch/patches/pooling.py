"""Adaptive average pooling for any input size."""

from collections.abc import Sequence
from typing import Any

import torch


def adaptive_average(axes: int, pool: Any, input: torch.Tensor) -> torch.Tensor:
    """Pools the last `axes` axes."""
    wanted = list(pool.output_size) if isinstance(pool.output_size, Sequence) else [pool.output_size] * axes
    if all(isinstance(size, int) and size == 1 for size in wanted):
        return input.mean(list(range(-axes, 0)), keepdim=True)
    for axis, size in zip(range(-axes, 0), wanted, strict=True):
        if size is not None:
            input = (input.transpose(axis, -1) @ _windows(input.shape[axis], size).to(input.dtype)).transpose(axis, -1)
    return input


def _windows(length: int, count: int) -> torch.Tensor:
    """Column i averages from floor(i * length / count) up to ceil((i + 1) * length / count)."""
    positions, starts = torch.arange(length)[:, None] * count, torch.arange(count) * length
    inside = ((positions + count > starts) & (positions < starts + length)).float()
    return inside / inside.sum(0, keepdim=True)
