"""Operators as the translator gets them: rewrites of the captured graph, and translations that replace its own.

`torch.onnx.export` traces the whole program again, to remove in-place operations and to decompose the operators
that it cannot translate. That takes longer than the capture. Most graphs need only a few local rewrites instead.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import BOOL, FLOAT, INT64, opset18
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TTensor
from torch.fx import Node

from onnxproof.exporters.torch.states.operators import TRANSLATIONS as RECURRENCES
from onnxproof.sources.pytorch import private_api
from onnxproof.sources.pytorch.private_api import CAST, INFERENCE_BATCH_NORM, SIZE_CHECK, TYPE_CHECK, WEIGHT_NORM, aten

op: Any = opset18  # its annotations cannot tell which type a constant has
_LOWEST = float(np.finfo(np.float32).min)
_FIRST_OPSET_WITH_GELU, _FIRST_OPSET_WITH_ATTENTION = 20, 23
_aten = torch.ops.aten
_RENAMED = {
    _aten.__and__.Tensor: _aten.bitwise_and.Tensor,
    _aten.__or__.Tensor: _aten.bitwise_or.Tensor,
    _aten.min.other: _aten.minimum.default,
}
_DETACHING = (_aten.detach.default, _aten.detach_.default)
_IN_PLACE = {
    _aten.add_.Tensor: _aten.add.Tensor,
    _aten.div_.Tensor: _aten.div.Tensor,
    _aten.mul_.Tensor: _aten.mul.Tensor,
    _aten.relu_.default: _aten.relu.default,
}


def _operators(names: str, *private: str) -> set[Any]:
    """The named operators that this release of PyTorch has."""
    return {aten(name) for name in (*names.split(), *private)} - {None}


_VIEWS = _operators(
    """alias.default chunk.default contiguous.default expand.default flatten.using_ints permute.default
    reshape.default select.int slice.Tensor split.Tensor split_with_sizes.default squeeze.dim t.default transpose.int
    unbind.int unsqueeze.default view.default"""
)
_FRESH = _operators(
    """abs.default add.Tensor addmm.default arange.default arange.start bitwise_and.Tensor bitwise_not.default
    bitwise_or.Tensor bmm.default cat.default clone.default conv1d.default conv2d.default cos.default cumsum.default
    div.Tensor embedding.default eq.Scalar eq.Tensor exp.default full_like.default gather.default ge.Scalar ge.Tensor
    gelu.default group_norm.default gt.Scalar gt.Tensor index.Tensor layer_norm.default le.Scalar le.Tensor
    lift_fresh_copy.default linear.default log.default lt.Scalar lt.Tensor matmul.default max_pool2d.default mean.dim
    minimum.default mul.Tensor ne.Scalar ne.Tensor neg.default new_ones.default ones.default pow.Tensor_Scalar
    relu.default repeat.default rsqrt.default scaled_dot_product_attention.default sigmoid.default silu.default
    sin.default softmax.int stack.default sub.Tensor sum.dim_IntList sym_size.int tanh.default topk.default
    upsample_bicubic2d.vec where.ScalarOther where.self zeros.default zeros_like.default""",
    CAST,
    INFERENCE_BATCH_NORM,
    WEIGHT_NORM,
)
_SIZES = {operator.add, operator.sub, operator.mul, operator.floordiv, operator.getitem, torch.sym_max, torch.sym_min}
_CHECKS = _operators("sym_constrain_range_for_size.default", SIZE_CHECK, TYPE_CHECK)


def translations(program: torch.export.ExportedProgram, opset: int) -> dict[Any, Callable[..., Any]]:
    def calls(target: Any) -> Any:
        return program.graph.find_nodes(op="call_function", target=target)

    table = {target: translation for target, translation in RECURRENCES.items() if calls(target)}
    if weight_norm := aten(WEIGHT_NORM):
        table[weight_norm] = _weight_norm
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


def skip_second_trace_if_possible(program: torch.export.ExportedProgram) -> None:
    """Rewrite the program in place. Its meaning stays, so no harm is done if the second trace is needed after all."""
    graph = program.graph
    for node in list(graph.nodes):
        if node.op == "call_function":
            _rewrite(node)
    for node in reversed(list(graph.nodes)):
        about_sizes = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | int)
        if node.op == "call_function" and about_sizes and not node.users:  # only a check read it
            graph.erase_node(node)
    program.graph_module.recompile()
    if {node.target for node in graph.nodes if node.op == "call_function"} <= {*_VIEWS, *_FRESH, *_SIZES, *RECURRENCES}:
        program.run_decompositions = lambda *arguments, **options: program


def _rewrite(node: Node) -> None:
    target, arguments = node.target, node.args
    source: Any = arguments[0] if arguments else None
    if target in _CHECKS:
        node.graph.erase_node(node)
    elif target in _RENAMED:
        node.target = _RENAMED[target]
    elif target in _DETACHING or (target is _aten.dropout.default and not arguments[2]):
        _bypass(node, source)
    elif getattr(target, "overloadpacket", None) in (_aten.to, _aten.type_as):
        dtype = node.meta["val"].dtype
        if dtype == source.meta["val"].dtype and not node.kwargs.get("copy") and True not in arguments[2:]:
            _bypass(node, source)
        elif cast := aten(CAST):
            node.target, node.args, node.kwargs = cast, (source,), {"dtype": dtype}
    elif target in _IN_PLACE and _has_no_alias(source, node):
        node.target = _IN_PLACE[target]
    elif target is _aten.adaptive_avg_pool2d.default and arguments[1] == [1, 1]:
        node.target, node.args = _aten.mean.dim, (source, [-1, -2], True)
    elif target is _aten.rsub.Scalar and len(arguments) == 2 and not node.kwargs:
        _as_sum_with_negative(node)
    elif target is _aten.unsqueeze.default and node.meta["val"].is_complex():
        _as_unsqueezed_pairs(node)
    elif target is _aten.batch_norm.default and not arguments[5] and None not in arguments[1:5]:
        _as_inference_batch_norm(node)


def _bypass(node: Node, source: Node) -> None:
    if any(user.op == "output" for user in node.users):  # the program's signature names this node
        node.target, node.args, node.kwargs = _aten.alias.default, (source,), {}
    else:
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)


def _has_no_alias(tensor: Node, writer: Node) -> bool:
    """Whether nothing but `writer`'s own result can show what it writes."""
    maker = tensor.args[0] if tensor.target is operator.getitem else tensor
    operands = [argument.meta["val"] for argument in writer.all_input_nodes]
    same_type = all(getattr(operand, "dtype", None) == tensor.meta["val"].dtype for operand in operands)
    read_before = all(user is writer or (user < writer and user.target in _FRESH) for user in tensor.users)
    return getattr(maker, "target", None) in _FRESH and same_type and read_before


def _as_sum_with_negative(node: Node) -> None:
    """Write `1.0 - mask` as a sum, since the translator cannot subtract integers from a float."""
    source: Any = node.args[0]
    if source.meta["val"].dtype in (torch.int32, torch.int64):
        with node.graph.inserting_before(node):
            negative = node.graph.call_function(_aten.neg.default, (source,))
        negative.meta = node.meta | {"val": source.meta["val"]}
        node.target, node.args = _aten.add.Tensor, (negative, node.args[1])


def _as_unsqueezed_pairs(node: Node) -> None:
    """Unsqueeze a complex tensor as pairs of floats, which is how the translator holds it."""
    source, axis = node.args
    assert isinstance(source, Node) and isinstance(axis, int)
    with node.graph.inserting_before(node):
        pairs = node.graph.call_function(_aten.view_as_real.default, (source,))
        wider = node.graph.call_function(_aten.unsqueeze.default, (pairs, axis % node.meta["val"].ndim))
    pairs.meta = node.meta | {"val": torch.view_as_real(source.meta["val"])}
    wider.meta = node.meta | {"val": torch.view_as_real(node.meta["val"])}
    node.target, node.args = _aten.view_as_complex.default, (wider,)


def _as_inference_batch_norm(node: Node) -> None:
    if not aten(INFERENCE_BATCH_NORM):
        return
    with node.graph.inserting_before(node):
        whole = node.graph.call_function(aten(INFERENCE_BATCH_NORM), (*node.args[:5], *node.args[6:8]))
    statistics: Any = node.args[3]
    whole.meta = node.meta | {"val": (node.meta["val"], statistics.meta["val"], statistics.meta["val"])}
    node.target, node.args = operator.getitem, (whole, 0)
