"""Mixtures of experts with no branch on data: every expert sees every token, and the router weighs the results.

Gathering each token's experts instead would copy their weights once per token. Here a weight is only ever read, as it
is stored.
"""

from typing import Any

import torch


def are_stacked(module: torch.nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def stacked(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """transformers' common layout: each projection is one tensor, with the expert as its first axis."""
    count = experts.down_proj.shape[0]
    inner = _project(experts, "gate_up_proj" if experts.has_gate else "up_proj", hidden_states)
    results = _project(experts, "down_proj", experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if getattr(experts, "has_post_expert_norm", False):
        owners = torch.arange(count)[:, None].expand(results.shape[:2])
        results = experts._apply_post_expert_norm(results.flatten(0, 1), owners.flatten()).reshape(results.shape)
    return _weighted(results, _shares(top_k_index, top_k_weights, count))


def _project(experts: Any, name: str, rows: torch.Tensor) -> torch.Tensor:
    weight = getattr(experts, name)
    product = rows @ weight if experts.is_transposed else _times_transposed(rows, weight)
    return product + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else product


def _times_transposed(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`rows @ weight.T` by transposing the rows, since a runtime would keep a transposed copy of the weight."""
    return (weight @ rows.transpose(-1, -2)).transpose(-1, -2)


def _shares(chosen: torch.Tensor, weights: torch.Tensor, count: int) -> torch.Tensor:
    """For each token, every expert's weight: zero for those that it did not choose."""
    return ((chosen[..., None] == torch.arange(count)).to(weights.dtype) * weights[..., None]).sum(1)


def _weighted(results: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    return (results * shares.t()[..., None]).sum(0)


def one_module_each(
    experts: Any, hidden_states: torch.Tensor, selected_experts: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    """Each expert is a module. The choice comes one-hot, and is all zero for a token that found its expert full."""
    shares = (selected_experts.to(routing_weights.dtype) * routing_weights[..., None]).sum(1)
    return _weighted(torch.stack([expert(hidden_states) for expert in experts.children()]), shares)


def concatenated(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Each projection is one matrix, with one expert's rows after another's."""
    mlp, rows = experts.mlp, hidden_states.reshape(-1, experts.hidden_size)
    inner = mlp.activation_fn(torch.nn.functional.linear(rows, mlp.w1)) * torch.nn.functional.linear(rows, mlp.v1)
    shares = _shares(top_k_index, top_k_weights, experts.num_experts)
    weighted = inner.reshape(-1, experts.num_experts, experts.ffn_hidden_size) * shares[..., None]
    result: torch.Tensor = weighted.flatten(1) @ mlp.w2
    return result.reshape(hidden_states.shape)
