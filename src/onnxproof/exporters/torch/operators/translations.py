"""Translations that replace the translator's own, where that is missing, wrong or wasteful."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import BOOL, FLOAT, INT64, opset18
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TTensor
from torch.fx import Node

from onnxproof.exporters.torch.operators import recurrent, suppression
from onnxproof.exporters.torch.states.operators import TRANSLATIONS as RECURRENCES
from onnxproof.sources.pytorch import private_api
from onnxproof.sources.pytorch.private_api import WEIGHT_NORM, aten

op: Any = opset18  # its annotations cannot tell which type a constant has
OWN_OPERATORS = RECURRENCES | recurrent.TRANSLATIONS | suppression.TRANSLATIONS
_LOWEST = float(np.finfo(np.float32).min)
_FIRST_OPSET_WITH_GELU, _FIRST_OPSET_WITH_ATTENTION = 20, 23
_aten = torch.ops.aten


def translations(program: torch.export.ExportedProgram, opset: int) -> dict[Any, Callable[..., Any]]:
    def calls(target: Any) -> Any:
        return program.graph.find_nodes(op="call_function", target=target)

    table = {target: translation for target, translation in OWN_OPERATORS.items() if calls(target)}
    if weight_norm := aten(WEIGHT_NORM):
        table[weight_norm] = _weight_norm
    table |= {_aten.atan2.default: _atan2, _aten.sort.stable: _stable_sort}
    attention = _aten.scaled_dot_product_attention.default
    if opset < _FIRST_OPSET_WITH_ATTENTION and calls(attention) and all(map(_is_plain_attention, calls(attention))):
        table[attention] = _attention
    kinds = {(call.kwargs.get("approximate", "none"), call.meta["val"].dtype) for call in calls(_aten.gelu.default)}
    if opset < _FIRST_OPSET_WITH_GELU and kinds <= {("none", torch.float32)}:
        table[_aten.gelu.default] = _gelu
    if any(isinstance(call.args[1], Node) for call in calls(_aten.repeat_interleave.self_int)):
        table[_aten.repeat_interleave.self_int] = _repeat_interleave
    if any(isinstance(call.args[1], Node) for call in calls(_aten.remainder.Scalar)):
        table[_aten.remainder.Scalar] = _remainder
    if calls(_aten.conv3d.default):
        table[_aten.conv3d.default] = _conv3d
    if any(_is_negative(operand) for call in calls(operator.floordiv) for operand in call.args):
        table[operator.floordiv] = _floor_divide
    return table


def _is_negative(operand: Any) -> bool:
    """Whether it is negative in the trace's example."""
    value = operand.meta["val"] if isinstance(operand, Node) else operand
    example: Any = private_api.example_size(value) if isinstance(value, torch.SymInt) else value
    return example is not None and bool(example < 0)


def _floor_divide(size: INT64, divisor: INT64) -> Any:
    """Division that rounds down, as in `-(-a // b)`. The translator's own rounds towards zero."""
    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


def _atan2(y: TFloat, x: TFloat) -> Any:
    """Also on the axes, where the signs of zeros decide, and at infinity."""
    one, quarter_turn = (op.CastLike(op.Constant(value_float=value), y) for value in (1.0, np.pi / 2))
    up, right = (op.Sign(op.Add(each, op.Reciprocal(each))) for each in (y, x))
    height = op.Abs(y)
    slope = op.Where(op.Equal(height, op.Abs(x)), op.Mul(op.Sign(height), right), op.Div(height, x))
    return op.Mul(up, op.Add(op.Atan(slope), op.Mul(op.Sub(one, right), quarter_turn)))


def _stable_sort(self: TTensor, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal values in their order."""
    return op.TopK(self, op.Gather(op.Shape(self), op.Constant(value_ints=[dim])), axis=dim, largest=descending)


def _repeat_interleave(self: TTensor, repeats: INT64, dim: int | None = None, output_size: int | None = None) -> Any:
    """`repeat_interleave` by a count that is itself a size, for which the translator's own widens the wrong axis."""
    tensor: Any = self
    rest = op.Constant(value_ints=[-1])
    axis, later = (0, 0) if dim is None else (dim % len(tensor.shape), len(tensor.shape) - dim % len(tensor.shape) - 1)
    tensor = op.Reshape(tensor, rest) if dim is None else tensor
    count = op.Concat(op.Reshape(repeats, rest), *[op.Constant(value_ints=[1])] * later, axis=0)
    copies = op.Expand(op.Unsqueeze(tensor, op.Constant(value_ints=[axis + 1])), count)
    return op.Reshape(copies, op.Concat(op.Shape(tensor, end=axis), rest, op.Shape(tensor, start=axis + 1), axis=0))


def _remainder(self: TTensor, other: INT64) -> Any:
    """By a number that may be a size, which the translator's own takes for a constant."""
    tensor: Any = self
    divisor = op.CastLike(other, tensor)
    if tensor.dtype.is_integer():
        return op.Mod(tensor, divisor)
    return op.Sub(tensor, op.Mul(op.Floor(op.Div(tensor, divisor)), divisor))


def _conv3d(
    input: TFloat,
    weight: TFloat,
    bias: TFloat | None = None,
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    groups: int = 1,
) -> Any:
    """The translator's own gives a layer without a bias one of the wrong shape."""
    strides, pads, dilations = (list(each) * (3 // len(each)) for each in (stride, padding, dilation))
    return op.Conv(input, weight, bias, strides=strides, pads=pads * 2, dilations=dilations, group=groups)


def _is_plain_attention(call: Node) -> bool:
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
    """Attention in a third of the usual nodes. The mask, not a search for NaN, says which rows attend to nothing."""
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
    """GELU, in the order of operations that ONNX Runtime recognises and fuses."""
    root, one, half = (op.Constant(value_float=value) for value in (2**0.5, 1.0, 0.5))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root)), one)), half)


def _weight_norm(direction: FLOAT, length: FLOAT, dim: int = 0) -> Any:
    weight: Any = direction
    others = [axis for axis in range(len(weight.shape)) if dim == -1 or axis != dim]
    return op.Mul(direction, op.Div(length, op.ReduceL2(direction, op.Constant(value_ints=others))))
