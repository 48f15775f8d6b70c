"""The functions with which transformers' layers carry a state, as operators that take any length on any state.

They lay a state out as ONNX Runtime's fused operators do, which is not always as transformers does.
"""

import sys
from functools import partial
from math import inf
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxproof.exporters.torch.states import operators
from onnxproof.sources.pytorch.private_api import replaced

SELECTIVE_SCAN, STATE_SPACE_DUAL = "mamba_selective_scan", "mamba2_scan_forward"


def file_of(module: torch.nn.Module) -> ModuleType | None:
    """The file of transformers that defines it. Each architecture's has its own copy of the loops, under one name."""
    name = type(module).__module__
    return sys.modules[name] if name.startswith("transformers.") else None


def is_state_space(module: torch.nn.Module) -> bool:
    return any(hasattr(file_of(module), name) for name in (SELECTIVE_SCAN, STATE_SPACE_DUAL))


def causal_conv(
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **ignored: object,
) -> Tensor:
    from transformers.activations import ACT2FN

    state = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)
    if state is None:
        state = hidden_states.new_zeros(*hidden_states.shape[:2], conv1d.kernel_size[0] - 1)
    is_silu = activation in ("silu", "swish")
    result: Tensor
    result, state = operators.causal_conv(hidden_states, conv1d.weight, conv1d.bias, state, is_silu)
    if cache is not None:
        layer = cache.layers[layer_idx]
        layer.conv_states[state_idx], layer.has_previous_state[state_idx] = state, True
    return result if is_silu or activation is None else ACT2FN[activation](result)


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
    states: list[Tensor] | None = None,
    **ignored: object,
) -> Any:
    """Mamba's recurrence, from the first of `states`, which it takes away. Tokens are [batch, features, time]."""
    dt = dt if delta_bias is None else dt + delta_bias[:, None]
    dt = functional.softplus(dt) if delta_softplus else dt
    state = states.pop(0) if states else x.new_zeros(x.shape[0], *decay.shape, 1)
    query, key, value, steps = (each.transpose(1, 2) for each in (reads, writes, x * dt, dt))
    result, state = operators.selective_scan(query, key, value, state, steps, decay)
    result = result.transpose(1, 2)
    result = result if D is None else result + x * D[:, None]
    result = result if z is None else result * functional.silu(z)
    return (result, state) if return_last_state else result


def scans_selectively(module: torch.nn.Module) -> bool:
    return hasattr(file_of(module), SELECTIVE_SCAN) and hasattr(module, "A_log")


def mixer_on_its_state(mixer: Any, hidden_states: Tensor, cache: Any = None, **keywords: Any) -> Any:
    """A Mamba layer whose scan goes on from the cache. One with several heads scans them in turn."""
    state = None if cache is None else cache.get_recurrent_state(mixer.layer_idx, state_idx=0)
    states = [] if state is None else list(state.unbind(1)) if mixer.A_log.ndim == 3 else [state]
    with replaced(file_of(mixer), SELECTIVE_SCAN, partial(selective_scan, states=states)):
        return type(mixer).forward(mixer, hidden_states, cache, **keywords)


def state_space_dual(
    mixer: Any, hidden_states: Tensor, writes: Tensor, reads: Tensor, dt: Tensor, cache: Any, **ignored: object
) -> Tensor:
    """Mamba2's recurrence, which is gated linear attention. Tokens are [batch, time, features]."""
    x = hidden_states.reshape(*hidden_states.shape[:2], mixer.num_heads, mixer.head_dim)
    query, key = (each.reshape(*x.shape[:2], mixer.n_groups, mixer.ssm_state_size) for each in (reads, writes))
    state = None if cache is None else cache.get_recurrent_state(mixer.layer_idx, state_idx=0)
    dt = functional.softplus(dt + mixer.dt_bias)[..., None]
    low, high = mixer.time_step_limit
    if low > 0 or high < inf:
        limited = dt.clamp(low, high)
        if state is not None:  # transformers leaves the limits out for one token on a filled state
            past = cache.layers[mixer.layer_idx].tokens_so_far
            is_step = (torch.full((), x.shape[1]) == 1) & (torch.full((), past) > 0)
            limited = torch.where(is_step, dt, limited)
        dt = limited
    if state is None:
        state = x.new_zeros(x.shape[0], mixer.num_heads, mixer.ssm_state_size, mixer.head_dim)
    result, state = operators.linear_attention(query, key, x * dt, state, dt * -mixer.A_log.exp()[:, None], None)
    if cache is not None:
        cache.update_recurrent_state(state, mixer.layer_idx)
    merged: Tensor = (result + x * mixer.D[:, None]).flatten(2)
    return merged


def delta_rule(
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
    """The linear attention of Qwen3.5, Kimi Linear and others. Tokens are [batch, time, heads, ...]."""
    if use_qk_l2norm_in_kernel:
        query, key = (each * torch.rsqrt((each * each).sum(-1, keepdim=True) + 1e-6) for each in (query, key))
    if initial_state is None:
        initial_state = value.new_zeros(value.shape[0], value.shape[2], key.shape[3], value.shape[3])
    query, decay = query * query.shape[-1] ** -0.5, g if g.ndim == 4 else g[..., None]
    result, state = operators.linear_attention(query, key, value, initial_state, decay, beta[..., None])
    return result, state if output_final_state else None
