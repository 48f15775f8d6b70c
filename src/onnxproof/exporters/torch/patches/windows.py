"""Longformer's attention, with the same windows and global tokens, in blocks whose number stays free."""

from typing import Any

import torch
from torch.nn.functional import pad

from onnxproof.sources.pytorch.private_api import assume

_LOWEST = torch.finfo(torch.float32).min


def windows_and_global_tokens(
    layer: Any,
    hidden_states: torch.Tensor,
    attention_mask: torch.Tensor,
    is_index_masked: torch.Tensor,
    is_index_global_attn: torch.Tensor,
    **_: object,
) -> tuple[torch.Tensor]:
    rows, length, width = hidden_states.shape
    side, heads, scale = layer.one_sided_attn_window_size, layer.num_heads, layer.head_dim**-0.5

    def split(states: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(states, 2, (heads, layer.head_dim)).transpose(1, 2)

    query = split(layer.query(hidden_states)) * scale
    key, value = split(layer.key(hidden_states)), split(layer.value(hidden_states))
    # The columns that are global in any row. The first always counts, so that there is one.
    columns = (is_index_global_attn.any(0) | (torch.arange(length) == 0)).nonzero()[:, 0]
    assume(columns.shape[0] >= 1)
    is_global = is_index_global_attn.index_select(1, columns)

    offsets = torch.arange(3 * side) - torch.arange(side)[:, None]
    is_local = _with_neighbours((attention_mask == 0).float()[:, None, :, None], side).transpose(3, 4) > 0
    near = query.reshape(rows, heads, -1, side, layer.head_dim) @ _with_neighbours(key, side).transpose(3, 4)
    near = near.masked_fill(~(is_local & (offsets >= 0) & (offsets <= 2 * side)), _LOWEST)
    far = (query @ key.index_select(2, columns).transpose(2, 3)).masked_fill(~is_global[:, None, None], _LOWEST)
    weights = torch.cat([near.reshape(rows, heads, length, 3 * side), far], dim=3).softmax(3)
    result = weights[..., : 3 * side].reshape(rows, heads, -1, side, 3 * side) @ _with_neighbours(value, side)
    result = result.reshape(query.shape) + weights[..., 3 * side :] @ value.index_select(2, columns)
    result = result.masked_fill(is_index_masked[:, None, :, None], 0)

    asking = split(layer.query_global(hidden_states)).index_select(2, columns) * scale
    scores = asking @ split(layer.key_global(hidden_states)).transpose(2, 3)
    answers = scores.masked_fill(is_index_masked[:, None, None], _LOWEST).softmax(3) @ split(
        layer.value_global(hidden_states)
    )
    placed = (torch.arange(length)[:, None] == columns).float() @ answers
    result = torch.where(is_index_global_attn[:, None, :, None], placed, result)
    return (result.transpose(1, 2).reshape(rows, length, width),)


def _with_neighbours(states: torch.Tensor, side: int) -> torch.Tensor:
    """[rows, heads, length, size] as blocks of `side` positions, each between the block before and the one after."""
    rows, heads, _, size = states.shape
    padded = pad(states, (0, 0, side, side))
    parts = (padded[:, :, : -2 * side], states, padded[:, :, 2 * side :])
    return torch.cat([part.reshape(rows, heads, -1, side, size) for part in parts], dim=3)
