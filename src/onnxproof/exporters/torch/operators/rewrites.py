"""Rewrites of the captured graph, which spare most graphs a second trace.

`torch.onnx.export` traces the whole program again, to remove in-place operations and to decompose the operators
that it cannot translate. That takes longer than the capture. Most graphs need only a few local rewrites instead.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from onnxproof.exporters.torch.operators.translations import OWN_OPERATORS
from onnxproof.sources.pytorch.private_api import CAST, INFERENCE_BATCH_NORM, SIZE_CHECK, TYPE_CHECK, WEIGHT_NORM, aten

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
_DROPOUTS = _operators("alpha_dropout.default dropout.default feature_alpha_dropout.default feature_dropout.default")
_SIZES = {operator.add, operator.sub, operator.mul, operator.floordiv, operator.getitem, torch.sym_max, torch.sym_min}
_CHECKS = _operators("sym_constrain_range_for_size.default", SIZE_CHECK, TYPE_CHECK)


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
    if {node.target for node in graph.nodes if node.op == "call_function"} <= {
        *_VIEWS,
        *_FRESH,
        *_SIZES,
        *OWN_OPERATORS,
    }:
        program.run_decompositions = lambda *arguments, **options: program


def _rewrite(node: Node) -> None:
    target, arguments = node.target, node.args
    source: Any = arguments[0] if arguments else None
    if target in _CHECKS:
        node.graph.erase_node(node)
    elif target in _RENAMED:
        node.target = _RENAMED[target]
    elif target in _DETACHING or (target in _DROPOUTS and not arguments[2]):
        _bypass(node, source)
    elif getattr(target, "overloadpacket", None) in (_aten.to, _aten.type_as):
        dtype = node.meta["val"].dtype
        if dtype == source.meta["val"].dtype and not node.kwargs.get("copy") and True not in arguments[2:]:
            _bypass(node, source)
        elif cast := aten(CAST):
            node.target, node.args, node.kwargs = cast, (source,), {"dtype": dtype}
    elif target in _IN_PLACE and _has_no_alias(source, node):
        node.target = _IN_PLACE[target]
    elif target is _aten.rsub.Scalar and len(arguments) == 2 and not node.kwargs:
        _as_sum_with_negative(node)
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


def _as_inference_batch_norm(node: Node) -> None:
    if not aten(INFERENCE_BATCH_NORM):
        return
    with node.graph.inserting_before(node):
        whole = node.graph.call_function(aten(INFERENCE_BATCH_NORM), (*node.args[:5], *node.args[6:8]))
    statistics: Any = node.args[3]
    whole.meta = node.meta | {"val": (node.meta["val"], statistics.meta["val"], statistics.meta["val"])}
    node.target, node.args = operator.getitem, (whole, 0)
