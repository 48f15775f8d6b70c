"""Mixtures of experts, without the loop over the chosen ones.

Each token gets a row for each of its choices, and the rows are sorted by expert. A projection is then one grouped
product, and all between two projections, such as the activation, runs once on all rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnxproof.exporters.torch.grouped_products import grouped_product


class _Routing:
    """The rows of the tokens that have `chosen` [tokens, choices] among `count` experts."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        self._choices, flat = chosen.shape[1], chosen.flatten()
        self.owners, self._order = flat.sort()
        self._counts = (flat[:, None] == torch.arange(count)).long().sum(0)

    def spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self._order.div(self._choices, rounding_mode="trunc"))

    def in_order(self, shares: Tensor) -> Tensor:
        """Each row's one of `shares` [tokens, choices], as a column."""
        return shares.reshape(-1, 1).index_select(0, self._order)

    def project(self, rows: Tensor, weights: Sequence[Tensor], *, transposed: bool) -> Tensor:
        product: Tensor = grouped_product(rows, self._counts, list(weights), transposed)
        return product

    def by_token(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._order.sort().indices).reshape(-1, self._choices, rows.shape[1])

    def combine(self, rows: Tensor, shares: Tensor) -> Tensor:
        """Each token's rows, weighed by its `shares` [tokens, choices] and added up."""
        return (self.by_token(rows) * shares[..., None]).sum(1)


def are_stacked_experts(module: torch.nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def stacked_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Experts in transformers' common form: each projection is one tensor, with the expert as its first axis."""
    routing = _Routing(top_k_index, experts.down_proj.shape[0])

    def project(name: str, rows: Tensor) -> Tensor:
        product = routing.project(rows, [getattr(experts, name)], transposed=not experts.is_transposed)
        return product + getattr(experts, f"{name}_bias")[routing.owners] if experts.has_bias else product

    inner = project("gate_up_proj" if experts.has_gate else "up_proj", routing.spread(hidden_states))
    results = project("down_proj", experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results, routing.owners)
    return routing.combine(results, top_k_weights)


def separate_experts(experts: Any, hidden_states: Tensor, selected_experts: Tensor, routing_weights: Tensor) -> Tensor:
    """Experts that are modules. The choice comes one-hot, and is all zero for a token that found its expert full."""
    modules, selected = list(experts.children()), selected_experts.to(routing_weights.dtype)
    routing = _Routing(selected.argmax(-1), len(modules))
    inner = routing.project(routing.spread(hidden_states), [each.wi.weight for each in modules], transposed=True)
    results = routing.project(modules[0].act(inner), [each.wo.weight for each in modules], transposed=True)
    return routing.combine(results, routing_weights * selected.sum(-1))


def concatenated_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Experts whose projections are one matrix each, with one expert's rows after another's."""
    mlp, routing = experts.mlp, _Routing(top_k_index, experts.num_experts)
    rows = routing.spread(hidden_states.reshape(-1, experts.hidden_size))
    gate, up = (routing.project(rows, [weight], transposed=True) for weight in (mlp.w1, mlp.v1))
    results = routing.project(mlp.activation_fn(gate) * up, [mlp.w2], transposed=False)
    return routing.combine(results, top_k_weights).reshape(hidden_states.shape)


def experts_of_weighed_tokens(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """A block that weighs what goes into an expert, where others weigh what comes out. Unchosen ones score 0."""
    experts, tokens = block.experts, hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    shares, chosen = scores.topk(block.top_k)
    routing = _Routing(chosen, block.num_experts)
    rows = routing.spread(tokens) * routing.in_order(shares)
    gate, up = routing.project(rows, [experts.gate_up_proj], transposed=False).chunk(2, -1)
    results = routing.project(up * experts.act_fn(gate), [experts.down_proj], transposed=False)
    return block.shared_expert(tokens) + routing.by_token(results).sum(1), logits
