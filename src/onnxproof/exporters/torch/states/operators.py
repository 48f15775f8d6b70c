"""The three recurrences as PyTorch operators. Each is traced and translated as one node, whatever the length.

Each takes the state before its tokens, and gives its result and the state after them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import onnx
import onnxscript
import torch
from onnxscript import FLOAT
from torch import Tensor
from torch.nn import functional

DOMAIN = "onnxproof"  # of the translated nodes, which `nodes.py` replaces


@torch.library.custom_op(f"{DOMAIN}::causal_conv", mutates_args=())
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, silu: bool) -> tuple[Tensor, Tensor]:
    """A depthwise convolution of [batch, channels, time]. The state is the last inputs, one fewer than the kernel."""
    whole = torch.cat([state, x], -1)
    result = functional.conv1d(whole, weight, bias, groups=len(weight))
    return functional.silu(result) if silu else result, whole[..., x.shape[-1] :].contiguous()


@torch.library.custom_op(f"{DOMAIN}::linear_attention", mutates_args=())
def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, decay: Tensor, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Gated linear attention, by the delta rule if it has a `beta`. The state is [batch, heads, key size, value size].

    The others are [batch, time, heads, size]. Neighbouring heads may share a query and a key. `decay` is a logarithm,
    for each head or each feature of its key.
    """
    query, key = (each.repeat_interleave(value.shape[2] // key.shape[2], dim=2) for each in (query, key))
    results = []
    for time in range(value.shape[1]):
        state, written = state * decay[:, time, :, :, None].exp(), value[:, time, :, None]
        if beta is not None:
            written = (written - key[:, time, :, None] @ state) * beta[:, time, :, None]
        state = state + key[:, time, :, :, None] * written
        results.append((query[:, time, :, None] @ state).squeeze(2))
    return torch.stack(results, 1), state.contiguous()


@torch.library.custom_op(f"{DOMAIN}::selective_scan", mutates_args=())
def selective_scan(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, steps: Tensor, rates: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba's recurrence. Each channel is a head with a value of one number, and decays by its `steps` x `rates`.

    `rates` is [channels, key size], the state [batch, channels, key size, 1], and the others [batch, time, size].
    """
    heads = query[:, :, None], key[:, :, None], value[..., None]
    result, state = linear_attention(*heads, state, steps[..., None] * rates, None)
    return result.squeeze(-1), state


def _shapes(result: int, state: int) -> Callable[..., tuple[Tensor, ...]]:
    return lambda *inputs: tuple(inputs[index].new_empty(inputs[index].shape) for index in (result, state))


causal_conv.register_fake(_shapes(0, 3))
linear_attention.register_fake(_shapes(2, 3))
selective_scan.register_fake(_shapes(2, 3))


@cache
def _onnx_operator(name: str, *attributes: str) -> Any:
    schema, floats = onnx.defs.OpSchema, "tensor(float)"
    optional: Any = schema.FormalParameterOption.Optional
    declared = schema(
        name,
        DOMAIN,
        1,
        inputs=[schema.FormalParameter(f"input_{index}", floats, param_option=optional) for index in range(6)],
        outputs=[schema.FormalParameter(output, floats) for output in ("result", "state")],
        attributes=[schema.Attribute(each, schema.AttrType.INT, "") for each in attributes],
    )
    return onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), name, declared)


def _node(name: str, *inputs: Any, **sizes: int) -> Any:
    return tuple(_onnx_operator(name, *sizes)(*inputs, **sizes))


def _causal_conv(x: FLOAT, weight: FLOAT, bias: FLOAT | None, state: FLOAT, silu: bool) -> Any:
    channels, _, kernel = _shape(weight)
    return _node("CausalConv", x, weight, bias, state, channels=channels, kernel=kernel, silu=int(silu))


def _linear_attention(query: FLOAT, key: FLOAT, value: FLOAT, state: FLOAT, decay: FLOAT, beta: FLOAT | None) -> Any:
    sizes = dict(
        zip(("groups", "key_size", "heads", "value_size"), (*_shape(key)[2:], *_shape(value)[2:]), strict=True)
    )
    return _node("LinearAttention", query, key, value, state, decay, beta, **sizes)


def _selective_scan(query: FLOAT, key: FLOAT, value: FLOAT, state: FLOAT, steps: FLOAT, rates: FLOAT) -> Any:
    return _node("SelectiveScan", query, key, value, state, steps, rates, channels=_shape(rates)[0])


def _shape(value: Any) -> list[Any]:
    return list(value.shape)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.onnxproof.causal_conv.default: _causal_conv,
    torch.ops.onnxproof.linear_attention.default: _linear_attention,
    torch.ops.onnxproof.selective_scan.default: _selective_scan,
}
