"""Translations that replace or add to the translator's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnxscript import BOOL, FLOAT
from onnxscript import opset18 as op

_LOWEST = float(np.finfo(np.float32).min)
_FIRST_OPSET_WITH_GELU, _FIRST_OPSET_WITH_ATTENTION = 20, 23


def translations(program: torch.export.ExportedProgram, opset: int) -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table: dict[Any, Callable[..., Any]] = {aten._weight_norm.default: _weight_norm}
    calls = program.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    if opset < _FIRST_OPSET_WITH_ATTENTION and calls and all(map(_is_plain_attention, calls)):
        table[aten.scaled_dot_product_attention.default] = _attention
    gelus = program.graph.find_nodes(op="call_function", target=aten.gelu.default)
    exact = (
        call.kwargs.get("approximate", "none") == "none" and call.meta["val"].dtype == torch.float32 for call in gelus
    )
    if opset < _FIRST_OPSET_WITH_GELU and all(exact):
        table[aten.gelu.default] = _gelu
    return table


def _is_plain_attention(call: torch.fx.Node) -> bool:
    query: Any = call.args[0]
    fake = query.meta["val"]
    extras = (*call.args[4:], *(value for name, value in call.kwargs.items() if name not in ("scale", "attn_mask")))
    scale = call.kwargs.get("scale")
    has_scale = isinstance(scale, float | int) or (scale is None and isinstance(fake.shape[-1], int))
    return fake.ndim == 4 and fake.dtype == torch.float32 and has_scale and not any(extras)


def _attention(
    query: FLOAT,
    key: FLOAT,
    value: FLOAT,
    attn_mask: FLOAT | BOOL | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A third of the usual nodes, and no search of the scores for NaN: the mask says which rows attend to nothing."""
    q: Any = query
    mask: Any = attn_mask
    factor = q.shape[-1] ** -0.5 if scale is None else float(scale)
    scores = op.MatMul(op.Mul(query, op.Constant(value_float=factor)), op.Transpose(key, perm=[0, 1, 3, 2]))
    if mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    zero, lowest = op.Constant(value_float=0.0), op.Constant(value_float=_LOWEST)
    if mask.dtype == BOOL.dtype:
        bias, seen = op.Where(mask, zero, lowest), mask
    else:
        bias, seen = op.Max(mask, lowest), op.GreaterOrEqual(mask, lowest)
    attends = op.ReduceMax(op.Cast(seen, to=FLOAT.dtype), op.Constant(value_ints=[-1]))
    return op.Mul(op.MatMul(op.Softmax(op.Add(scores, bias), axis=-1), value), attends)


def _gelu(x: FLOAT, approximate: str = "none") -> Any:
    """In the order of operations that ONNX Runtime recognises and fuses."""
    root, one, half = (op.Constant(value_float=value) for value in (2**0.5, 1.0, 0.5))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root)), one)), half)


def _weight_norm(direction: FLOAT, length: FLOAT, dim: int = 0) -> Any:
    weight: Any = direction
    others = [axis for axis in range(len(weight.shape)) if dim == -1 or axis != dim]
    return op.Mul(direction, op.Div(length, op.ReduceL2(direction, op.Constant(value_ints=others))))
