"""Functions that read or write the places that indices and masks name."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from onnxproof.sources.pytorch.private_api import is_known


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    count: Any = (input.max() + 1).item() if isinstance(num_classes, int) and num_classes < 0 else num_classes
    return (input[..., None] == torch.arange(count)).long()


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    values, chosen = torch.broadcast_tensors(input, mask)
    selected: Tensor = values.flatten()[chosen.flatten()]
    return selected


def isin(elements: Tensor, test_elements: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (torch.as_tensor(elements)[..., None] == torch.as_tensor(test_elements).flatten()).sum(-1)
    return found == 0 if invert else found > 0


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """The translator takes the last value for a mean, and the lowest float for a maximum of minus infinity."""
    if not input.ndim:
        return NotImplemented
    src = _cut_to(index, src)
    if reduce in ("sum", "mean", "prod"):
        start = input if include_self else input.scatter(dim, index, torch.full_like(src, reduce == "prod"))
    else:  # any of the values is as good a start as the type's end
        start = input if include_self else input.scatter(dim, index, src)
    if reduce != "mean":
        return start.scatter_reduce(dim, index, src, reduce)
    counts = torch.full_like(input, int(include_self)).scatter_add(dim, index, torch.ones_like(src)).clamp(min=1)
    return start.scatter_add(dim, index, src).div(counts, rounding_mode=None if input.is_floating_point() else "floor")


def scatter(method: str, input: Tensor, dim: int, index: Tensor, src: object) -> Any:
    """PyTorch allows more values than indices, and ONNX does not."""
    return getattr(input, method)(dim, index, _cut_to(index, src)) if isinstance(src, Tensor) else NotImplemented


def _cut_to(index: Tensor, src: Tensor) -> Tensor:
    for axis, size in enumerate(index.shape):
        if not is_known(size == src.shape[axis]):
            src = src.index_select(axis, torch.arange(size))
    return src


def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    spread = index.long().reshape(-1, *[1] * (input.ndim - 1 - dim % input.ndim)).expand_as(source)
    return scatter_reduce(input, dim, spread, source, reduce, include_self=include_self)


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Any:
    """By a size."""
    steps, axes = (list(each) if isinstance(each, Sequence) else [each] for each in (shifts, dims))
    if all(isinstance(step, int) for step in steps) or not axes:
        return NotImplemented
    for step, axis in zip(steps, axes, strict=True):
        input = input.index_select(axis, (torch.arange(input.shape[axis]) - step) % input.shape[axis])
    return input


def tensor_split(input: Tensor, sections: object, dim: int = 0) -> Any:
    """Of a free size, whose remainder decides which parts are longer."""
    size = input.shape[dim]
    if isinstance(size, int) or not isinstance(sections, int):
        return NotImplemented
    ends = list(accumulate(((size + sections - 1 - part) // sections for part in range(sections)), initial=0))
    return tuple(input.index_select(dim, torch.arange(start, end)) for start, end in pairwise(ends))
