"""What the replacements of calls share."""

from torch import Tensor

_ROUNDING = 1e-4  # of the largest value


def agrees(fused: Tensor, plain: Tensor) -> bool:
    return bool((fused - plain).abs().max() <= _ROUNDING * plain.abs().max())


def side_by_side(heads: Tensor) -> Tensor:
    """[rows, heads, tokens, size] as [rows, tokens, heads * size], which is how the operators take it."""
    rows, count, tokens, size = heads.shape
    return heads.transpose(1, 2).reshape(rows, tokens, count * size)
