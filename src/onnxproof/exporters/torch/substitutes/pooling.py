"""Pooling and resizing whose windows depend on the size of the input. `rank` is the number of pooled axes."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxproof.sources.pytorch.private_api import is_known

Sizes = int | Sequence[int | None]


def _by_axis(rank: int, sizes: Sizes) -> Iterator[tuple[int, Any]]:
    each = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return zip(range(-rank, 0), each * (rank // len(each)), strict=True)


def _are_all(value: int, rank: int, sizes: Sizes) -> bool:
    return all(isinstance(size, int) and size == value for _, size in _by_axis(rank, sizes))


def adaptive_average(rank: int, input: Tensor, output_size: Sizes) -> Tensor:
    if _are_all(1, rank, output_size):
        return input.mean(list(range(-rank, 0)), keepdim=True)
    for axis, size in _by_axis(rank, output_size):
        if size is not None:
            input = (input.transpose(axis, -1) @ _windows(input.shape[axis], size).to(input.dtype)).transpose(axis, -1)
    return input


def _windows(length: int, count: int) -> Tensor:
    """The pooling matrix. Column i averages from floor(i * length / count) up to ceil((i + 1) * length / count)."""
    positions, starts = torch.arange(length)[:, None] * count, torch.arange(count) * length
    inside = ((positions + count > starts) & (positions < starts + length)).float()
    return inside / inside.sum(0, keepdim=True)


def adaptive_maximum(rank: int, input: Tensor, output_size: Sizes, return_indices: bool = False) -> Any:
    if return_indices:
        return NotImplemented
    if _are_all(1, rank, output_size):
        return input.amax(list(range(-rank, 0)), keepdim=True)
    for axis, count in _by_axis(rank, output_size):
        if count is not None:
            length = input.shape[axis]
            starts = torch.arange(count)[:, None] * length
            # A shorter window repeats its last place.
            places = (starts // count + torch.arange(length // count + 2)).minimum((starts + length - 1) // count)
            input = input.movedim(axis, -1)[..., places].amax(-1).movedim(-1, axis)
    return input


def _whole_axes(rank: int, input: Tensor, kernel_size: Sizes, padding: Sizes) -> list[int]:
    """The axes that the window spans, if its size is free and it is 1 along all others."""
    sizes = dict(_by_axis(rank, kernel_size))
    whole = [axis for axis, size in sizes.items() if is_known(size == input.shape[axis])]
    others_stay = all(isinstance(size, int) and size == 1 for axis, size in sizes.items() if axis not in whole)
    is_free = not all(isinstance(size, int) for size in sizes.values())
    return whole if is_free and others_stay and _are_all(0, rank, padding) else []


def _skips_nothing(rank: int, whole: list[int], stride: Sizes | None) -> bool:
    steps = () if stride is None or stride in ([], ()) else _by_axis(rank, stride)
    return all(axis in whole or is_known(step == 1) for axis, step in steps)


def average(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override:  # the translator ignores it
        if ceil_mode:
            return NotImplemented
        means = getattr(functional, f"avg_pool{rank}d")(input, kernel_size, stride or kernel_size, padding)
        return means * (prod(size for _, size in _by_axis(rank, kernel_size)) / divisor_override)
    whole = _whole_axes(rank, input, kernel_size, padding)
    return input.mean(whole, keepdim=True) if whole and _skips_nothing(rank, whole, stride) else NotImplemented


def maximum(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    whole = [] if return_indices else _whole_axes(rank, input, kernel_size, padding)
    return input.amax(whole, keepdim=True) if whole and _skips_nothing(rank, whole, stride) else NotImplemented


def interpolate(input: Tensor, size: Sizes | None = None, scale_factor: Any = None, mode: str = "", **_: object) -> Any:
    rank = input.ndim - 2
    if mode == "nearest" and size is not None:
        return _nearest(input, dict(_by_axis(rank, size)))
    if mode != "area":
        return NotImplemented
    if size is None:
        size = [torch.sym_int(input.shape[axis] * factor) for axis, factor in _by_axis(rank, scale_factor)]
    return adaptive_average(rank, input, size)


def _nearest(input: Tensor, sizes: dict[int, Any]) -> Any:
    """PyTorch multiplies by a ratio of sizes and ONNX divides by its inverse, so they round to other neighbours."""
    if any(isinstance(size, Tensor) for size in sizes.values()):
        return NotImplemented
    if all(is_known(size % input.shape[axis] == 0) for axis, size in sizes.items()):
        return NotImplemented
    for axis, size in sizes.items():
        given, wanted = (torch.full((), each, dtype=torch.long) for each in (input.shape[axis], size))
        places = (torch.arange(size).float() * (given.float() / wanted.float())).long()
        input = input.index_select(axis, places.minimum(given - 1))
    return input
