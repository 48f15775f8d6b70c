"""Fuses softmax(scale * Q Kᵀ + biases) V into MultiHeadAttention. The projections and the cache stay outside it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxproof.passes.fusing.editing import MICROSOFT, Replacement, either_way, hand_over, maker, only_reader, operands
from onnxproof.passes.fusing.sizes import Shape, Size, Sizes, same, same_shape

_AS_IS, _HEADS_SWAPPED, _LAST_SWAPPED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)
_INT64 = ir.DataType.INT64
_ABSORBING = -1e30  # adding a score to so low a number leaves it as it is


@dataclass(frozen=True)
class _Heads:
    """Queries, keys or values as (batch, heads, length, size): `source`, transposed by `axes`, times `scale`."""

    source: ir.Value
    axes: tuple[int, ...]
    scale: float
    shape: Shape


@dataclass(frozen=True)
class _Bias:
    """A term that is added to the scores, or that takes their place where `condition` equals `hides`."""

    term: ir.Value
    condition: ir.Value | None = None
    hides: bool = True


@dataclass(frozen=True)
class _Scores:
    queries: _Heads
    keys: _Heads
    scale: float
    biases: tuple[_Bias, ...] = ()
    shape_readers: tuple[ir.Node, ...] = ()  # as of `mask.expand_as(scores)`


def fuse_attention(graph: ir.Graph, sizes: Sizes) -> None:
    fusion = _Fusion(graph, sizes)
    for node in list(graph):
        if node.op_type == "Softmax" and len(sizes.shape(node.outputs[0])) == len(_AS_IS):
            fusion.apply(node)


class _Fusion:
    def __init__(self, graph: ir.Graph, sizes: Sizes) -> None:
        self._graph, self._sizes = graph, sizes
        self._biases: dict[tuple[tuple[_Bias, ...], Size, Size], ir.Value] = {}  # layers share them

    def apply(self, softmax: ir.Node) -> None:
        # Before opset 13 the default is the second axis.
        axis = softmax.attributes.get_int("axis", -1 if self._graph.opset_imports[""] >= 13 else 1)
        scores, weights = self._scores(operands(softmax)[0]), self._without_nan(softmax.outputs[0])
        product = only_reader(weights, "MatMul")
        if axis not in (-1, 3) or scores is None or product is None or product.inputs[0] is not weights:
            return
        values, (end, factor) = self._heads(operands(product)[1], _AS_IS), self._ending(product.outputs[0])
        if values is None or end is None or weights.dtype != ir.DataType.FLOAT or not self._fits(scores, values):
            return
        new = Replacement(self._graph, end, softmax)
        for reader in scores.shape_readers:
            parts = (_lengths(new, scores.queries, 0, 1, 2), _lengths(new, scores.keys, 2))
            hand_over(reader.outputs[0], new.value("Concat", *parts, axis=0, dtype=_INT64))
        result = self._attended(new, scores, values)
        if weights is not softmax.outputs[0]:
            lost = new.value("IsNaN", result, dtype=ir.DataType.BOOL)
            result = new.value("Where", lost, new.constant(0, np.float32), result)
        result = new.value("Reshape", result, new.constant([0, 0, values.shape[1], values.shape[3]]))
        if factor is not None:
            result = new.value("Mul", result, new.value("Transpose", factor, perm=_HEADS_SWAPPED))
        self._sizes.alias(result, end.outputs[0])
        hand_over(end.outputs[0], result)

    def _scores(self, value: ir.Value) -> _Scores | None:
        """What the value is made of, if it holds scores that only the softmax needs."""
        node, readers = value.producer(), tuple(filter(_reads_whole_shape, value.consumers()))
        if node is None or len(value.uses()) != len(readers) + 1 or value.is_graph_output():
            return None
        scores = self._made_by(node)
        return scores and replace(scores, shape_readers=scores.shape_readers + readers)

    def _made_by(self, node: ir.Node) -> _Scores | None:
        if node.op_type == "Add":
            for term, bias in either_way(node):
                if scores := self._scores(term):
                    return replace(scores, biases=(*scores.biases, _Bias(bias)))
        elif node.op_type == "Where":
            condition, if_true, if_false = operands(node)
            for hides, filler, kept in ((True, if_true, if_false), (False, if_false, if_true)):
                if (self._sizes.number(filler) or 0) <= _ABSORBING and (scores := self._scores(kept)):
                    return replace(scores, biases=(*scores.biases, _Bias(filler, condition, hides)))
        elif scaled := self._scaled(node.outputs[0]):
            if (scores := self._scores(scaled[0])) and not scores.biases:
                return replace(scores, scale=scores.scale * scaled[1])
        elif node.op_type in ("MatMul", "FusedMatMul"):
            settings = {name: each.value for name, each in node.attributes.items()}
            scale, key_axes = settings.pop("alpha", 1.0), _AS_IS if settings.pop("transB", 0) else _LAST_SWAPPED
            queries, keys = map(self._heads, operands(node), (_AS_IS, key_axes))
            if queries and keys and not any(settings.values()):
                return _Scores(queries, keys, scale * queries.scale * keys.scale)
        return None

    def _scaled(self, value: ir.Value) -> tuple[ir.Value, float] | None:
        """The operand and the factor, if the value is another times a constant."""
        if (node := maker(value, "Div")) and (number := self._sizes.number(node.inputs[1])):
            return operands(node)[0], 1 / number
        for operand, factor in either_way(maker(value, "Mul")):
            if number := self._sizes.number(factor):
                return operand, number
        return None

    def _heads(self, value: ir.Value, axes: tuple[int, ...], scale: float = 1.0) -> _Heads | None:
        shape = self._sizes.shape(value)
        if len(shape) != len(axes):
            return None
        if (node := maker(value, "Transpose")) and (order := node.attributes.get_ints("perm")):
            return self._heads(operands(node)[0], tuple(order[axis] for axis in axes), scale)
        if scaled := self._scaled(value):
            return self._heads(scaled[0], axes, scale * scaled[1])
        return _Heads(value, axes, scale, tuple(shape[axis] for axis in axes))

    def _without_nan(self, weights: ir.Value) -> ir.Value:
        """The value past PyTorch's guard, if there is one, which zeroes the rows that attend to nothing."""
        match {node.op_type: node for node in weights.consumers()}:
            case {"IsNaN": test, "Where": choice} if len(weights.uses()) == 2 and not weights.is_graph_output():
                if only_reader(test.outputs[0], "Where") is choice and self._sizes.number(choice.inputs[1]) == 0:
                    return choice.outputs[0]
        return weights

    def _ending(self, value: ir.Value) -> tuple[ir.Node | None, ir.Value | None]:
        """The Transpose that puts the heads side by side again, and the factor that the result gets before that."""
        factor = None
        if node := only_reader(value, "Mul"):
            factor = next(other for one, other in either_way(node) if one is value)
            if factor is value or len(self._sizes.shape(factor)) != len(_AS_IS):
                return None, None
            value = node.outputs[0]
        node = only_reader(value, "Reshape")
        if node and same_shape(self._sizes.shape(value), self._sizes.shape(node.outputs[0])):
            value = node.outputs[0]
        node = only_reader(value, "Transpose")
        return node if node and tuple(node.attributes.get_ints("perm", ())) == _HEADS_SWAPPED else None, factor

    def _fits(self, scores: _Scores, values: _Heads) -> bool:
        """The operator broadcasts only the bias, over the batch and the heads."""
        batch, heads, _, size = scores.queries.shape
        if not isinstance(heads, int) or not isinstance(size, int) or values.scale != 1:
            return False
        if not all(same(batch, each.shape[0]) and each.shape[1::2] == (heads, size) for each in (scores.keys, values)):
            return False
        for bias in scores.biases:
            shape = self._sizes.shape(bias.condition or bias.term)
            pairs = zip(reversed(shape), reversed((*scores.queries.shape[:3], scores.keys.shape[2])), strict=False)
            if not 0 < len(shape) <= len(_AS_IS) or any(own == 1 and given != 1 for given, own in pairs):
                return False
        return True

    def _attended(self, new: Replacement, scores: _Scores, values: _Heads) -> ir.Value:
        queries = self._side_by_side(new, scores.queries)
        # Keys and values that come from a cache are taken as they lie there.
        is_fresh = scores.keys.axes == values.axes == _HEADS_SWAPPED
        memory = [self._side_by_side(new, each) if is_fresh else _laid_out(new, each) for each in (scores.keys, values)]
        inputs: list[ir.Value | None] = [queries, *memory]
        if scores.biases:
            key = (scores.biases, scores.queries.shape[2], scores.keys.shape[2])
            if key not in self._biases:
                self._biases[key] = _whole_bias(new, scores)
            inputs += [None, None, self._biases[key]]
        heads = values.shape[1]
        return new.value("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=heads, scale=float(scores.scale))

    def _side_by_side(self, new: Replacement, heads: _Heads) -> ir.Value:
        """As (batch, length, heads * size)."""
        value = _laid_out(new, heads, _HEADS_SWAPPED)
        if node := maker(value, "Reshape"):
            before = self._sizes.shape(node.inputs[0])
            if same_shape(before[:-1], heads.shape[::2]):
                return operands(node)[0]
        return new.value("Reshape", value, new.constant([0, 0, math.prod(heads.shape[1::2])]))


def _laid_out(new: Replacement, heads: _Heads, order: tuple[int, ...] = _AS_IS) -> ir.Value:
    axes = tuple(heads.axes[axis] for axis in order)
    return heads.source if axes == _AS_IS else new.value("Transpose", heads.source, perm=axes)


def _reads_whole_shape(node: ir.Node) -> bool:
    return node.op_type == "Shape" and not node.attributes.get_int("start") and "end" not in node.attributes


def _lengths(new: Replacement, heads: _Heads, *axes: int) -> ir.Value:
    shape = new.value("Shape", heads.source, dtype=_INT64)
    return new.value("Gather", shape, new.constant([heads.axes[axis] for axis in axes]), dtype=_INT64)


def _whole_bias(new: Replacement, scores: _Scores) -> ir.Value:
    """All biases in one, with four axes, a row for each query and a column for each key."""
    total = None
    for bias in scores.biases:
        if bias.condition is None:
            total = bias.term if total is None else new.value("Add", total, bias.term)
        else:
            choices = [bias.term, total or new.constant(0, np.float32)]
            total = new.value("Where", bias.condition, *(choices if bias.hides else reversed(choices)))
    sizes = (new.constant([1, 1]), _lengths(new, scores.queries, 2), _lengths(new, scores.keys, 2))
    return new.value("Expand", total, new.value("Concat", *sizes, axis=0, dtype=_INT64))
