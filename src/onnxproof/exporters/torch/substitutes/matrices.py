"""Products, distances, and small systems of equations such as those of cameras and poses."""

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_MOST_ROWS = 16  # the graph has a dozen nodes for each


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *rest: Any, **options: Any
) -> Any:
    """With other than the four axes that the translator takes."""
    if query.ndim == key.ndim == value.ndim == 4:
        return NotImplemented
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def with_four_axes(x: Tensor) -> Tensor:
        x = x[(None,) * max(3 - x.ndim, 0)]
        return x.expand(*batch, -1, -1, -1).flatten(0, -4) if batch else x[None]

    mask = None if attn_mask is None else with_four_axes(attn_mask)
    query4, key4, value4 = map(with_four_axes, (query, key, value))
    result = functional.scaled_dot_product_attention(query4, key4, value4, mask, *rest, **options)
    return result.unflatten(0, batch) if batch else result[(0,) * (4 - max(query.ndim, key.ndim))]


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Each axis runs from -1 to 1, or as far as the centres of its outer cells."""
    grid = theta[..., -1][(slice(None), *[None] * len(size[2:]))]
    for axis, count in enumerate(reversed(size[2:])):
        centred = (torch.arange(count) * 2 + 1 - count).to(theta.dtype)
        places = centred / (centred[-1].clamp(min=1) if align_corners else centred[-1] + 1)
        grid = grid + places[(..., *[None] * (axis + 1))] * theta[..., axis][(slice(None), *[None] * len(size[2:]))]
    return grid


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Any:
    if isinstance(dims, Tensor):
        return NotImplemented
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = list(ascii_lowercase[: a.ndim]), list(ascii_lowercase[a.ndim : a.ndim + b.ndim])
    for ours, theirs in zip(*summed, strict=True):
        right[theirs] = left[ours]
    kept = [axis for axis in left + right if (axis in left) != (axis in right)]
    return torch.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


def kron(input: Tensor, other: Tensor) -> Any:
    if input.ndim != other.ndim:
        return NotImplemented
    outer, inner = input[(slice(None), None) * input.ndim], other[(None, slice(None)) * other.ndim]
    return (outer * inner).reshape([ours * theirs for ours, theirs in zip(input.shape, other.shape, strict=True)])


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: object = None) -> Any:
    """Euclidean distances come from one product. That is in float64, or near points would lose half their digits."""
    if p != 2:
        return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, dim=-1)
    a, b = x1.double(), x2.double().mT
    squares = (a * a).sum(-1, keepdim=True) + (b * b).sum(-2, keepdim=True) - (a @ b) * 2
    return squares.to(x1.dtype).relu().sqrt()


def inverse(input: Tensor) -> Any:
    return (
        solve(input, torch.eye(input.shape[-1], dtype=input.dtype).expand_as(input)) if _fits(input) else NotImplemented
    )


def solve(matrix: Tensor, values: Tensor) -> Any:
    """Gauss-Jordan elimination, with the largest pivot of each column."""
    if not _fits(matrix) or not (values.ndim == 1 or values.ndim >= matrix.ndim - 1):
        return NotImplemented
    if values.ndim < matrix.ndim:
        return solve(matrix, values[..., None].expand(*matrix.shape[:-1], 1))[..., 0]
    size, batch = matrix.shape[-1], torch.broadcast_shapes(matrix.shape[:-2], values.shape[:-2])
    system = torch.cat([each.expand(*batch, -1, -1) for each in (matrix, values)], dim=-1)
    rows, unused = torch.arange(size)[:, None], torch.ones_like(system[..., :1])
    for index in range(size):
        column = system[..., index : index + 1]
        chosen = (rows == (column.abs() * unused).argmax(-2, keepdim=True)).to(system.dtype)
        pivot = (system * chosen).sum(-2, keepdim=True)
        pivot = pivot / pivot[..., index : index + 1]
        system, unused = (system - column * pivot) * (1 - chosen) + pivot * chosen, unused - chosen
    return system[..., :size].mT @ system[..., size:]  # the left part is now the order of the pivots


def _fits(matrix: Tensor) -> bool:
    return matrix.is_floating_point() and isinstance(matrix.shape[-1], int) and matrix.shape[-1] <= _MOST_ROWS
