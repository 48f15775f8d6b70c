"""Elementwise functions, ranges and running products."""

from typing import Any

import torch
from torch import Tensor


def hypot(input: Tensor, other: Tensor) -> Tensor:
    return (input * input + other * other).sqrt()


def copysign(input: Tensor, other: Tensor | float) -> Tensor:
    signed = torch.as_tensor(other)
    return input.abs() * (signed + signed.reciprocal()).sign()  # the reciprocal tells -0 from 0


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """Without overflow, and also for two infinities."""
    gap = (input - other).abs().masked_fill(input == other, 0)
    return input.maximum(other) + (-gap).exp().log1p()


def fmax(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input > other) | (other != other), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input < other) | (other != other), input, other)


def linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **_: object) -> Any:
    """Of a free length, or between sizes. Like PyTorch, it counts each half from the nearer end."""
    if all(isinstance(each, int | float) for each in (start, end, steps)):
        return NotImplemented
    first, last, count = (torch.zeros(()) + each for each in (start, end, steps))
    places, step = torch.arange(steps), (last - first) / (count - 1).clamp(min=1)
    values = torch.where(places * 2 < count, first + step * places, last - step * (count - 1 - places))
    return values.to(dtype or values.dtype)


def cumprod(input: Tensor, dim: int) -> Tensor:
    """By a running sum of logarithms. That is in float64, since its rounding grows with the sum."""
    size = input.double().abs().log().cumsum(dim).exp()
    product = size * (1 - (input < 0).cumsum(dim) % 2 * 2)
    return product.to(input.dtype) if input.is_floating_point() else product.round().long()


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Any:
    return NotImplemented if training else torch.nn.functional.leaky_relu(input, (lower + upper) / 2, inplace)
