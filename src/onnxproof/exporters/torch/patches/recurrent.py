"""The recurrences of state-space and linear-attention layers, written for any length."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxproof.sources.pytorch.private_api import scan


def file_of(module: torch.nn.Module) -> ModuleType | None:
    """The file of transformers that defines it. Each architecture's has its own copy of the loops, under one name."""
    name = type(module).__module__
    return sys.modules[name] if name.startswith("transformers.") else None


def selective_scan(
    x: Tensor,
    dt: Tensor,
    decay: Tensor,
    writes: Tensor,
    reads: Tensor,
    D: Tensor | None = None,  # noqa: N803
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **ignored: object,
) -> Any:
    """Mamba's recurrence, as a scan. All but `decay` are [batch, features, time]."""
    dt = dt if delta_bias is None else dt + delta_bias[:, None]
    dt = functional.softplus(dt) if delta_softplus else dt

    # `decay` is carried along, so that the body reads nothing outside it and can have a precision of its own.
    def step(carried: list[Tensor], token: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        (state, decay), (x, dt, write, read) = carried, token
        state = (decay * dt[:, :, None]).exp() * state + dt[:, :, None] * write[:, None] * x[:, :, None]
        return [state, decay.clone()], (state * read[:, None]).sum(-1)

    tokens = [each.permute(2, 0, 1).contiguous() for each in (x, dt, writes, reads)]
    (state, _), result = scan(step, [x.new_zeros(x.shape[0], *decay.shape), decay], tokens)
    result = result.permute(1, 2, 0)
    result = result if D is None else result + x * D[:, None]
    result = result if z is None else result * functional.silu(z)
    return (result, state) if return_last_state else result


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **ignored: object,
) -> tuple[Tensor, Tensor | None]:
    """The linear attention of Qwen3.5 and others, as a scan. All are [batch, time, heads, ...]."""
    if use_qk_l2norm_in_kernel:
        query, key = (each * torch.rsqrt((each * each).sum(-1, keepdim=True) + 1e-6) for each in (query, key))
    query, key = (each.repeat_interleave(value.shape[2] // key.shape[2], dim=2) for each in (query, key))

    def step(state: Tensor, token: list[Tensor]) -> tuple[Tensor, Tensor]:
        query, key, value, kept, rate = token
        state = state * kept[..., None, None]
        correction = (value[..., None, :] - key[..., None, :] @ state) * rate[..., None, None]
        state = state + key[..., None] * correction
        return state, (query[..., None, :] @ state).squeeze(-2)

    sequences = (query * query.shape[-1] ** -0.5, key, value, g.exp(), beta)
    if initial_state is None:
        initial_state = value.new_zeros(value.shape[0], value.shape[2], key.shape[3], value.shape[3])
    state, result = scan(step, initial_state, [each.transpose(0, 1).contiguous() for each in sequences])
    return result.transpose(0, 1).contiguous(), state if output_final_state else None
