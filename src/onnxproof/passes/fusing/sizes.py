"""The sizes that ONNX's shape inference loses at a Reshape with a computed target, and at a broadcast."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import onnx_ir as ir

Size = int | frozenset[str]  # a number, or the names under which a dynamic size is known
Shape = tuple[Size, ...]

_LONGEST_SHAPE = 8
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Where")
_KEEPING_SHAPE = {"LayerNormalization", "SkipLayerNormalization", "SimplifiedLayerNormalization", "Softmax", "Cast"}
_KEEPING_SHAPE |= {"Gelu", "BiasGelu", "FastGelu", "QuickGelu", "Relu", "Sigmoid", "Tanh", "Identity"}
_ARITHMETIC: dict[str, Callable[..., float]] = {"Sqrt": math.sqrt, "Mul": operator.mul, "Div": operator.truediv}


def same(first: Size, second: Size) -> bool:
    if isinstance(first, int) or isinstance(second, int):
        return first == second
    return not first.isdisjoint(second)


def same_shape(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


class Sizes:
    """The shape of each value of a graph, and the elements of those that are computed from shapes."""

    def __init__(self, graph: ir.Graph) -> None:
        self._shapes: dict[ir.Value, Shape] = {}
        self._elements: dict[ir.Value, Sequence[Any]] = {}
        self._named: dict[str, Size] = {}
        for value in (*graph.inputs, *graph.initializers.values()):
            self._record(value, None)
            tensor = value.const_value
            if tensor is not None and tensor.size <= _LONGEST_SHAPE and not value.is_graph_input():
                self._elements[value] = tensor.numpy().ravel().tolist()
        for node in graph:
            for index, value in enumerate(node.outputs):
                self._record(value, None if index else self._inferred(node))
            if node.outputs and (elements := self._evaluated(node)) is not None:
                self._elements[node.outputs[0]] = elements

    def shape(self, value: ir.Value | None) -> Shape:
        """Empty for a scalar, and where the rank is unknown."""
        return self._shapes.get(value, ()) if value else ()

    def number(self, value: ir.Value | None) -> float | None:
        """The one element of a value that is the same for every input."""
        match self._elements.get(value) if value else None:
            case [int() | float() as number]:
                return number
        return None

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        self._shapes[new] = self.shape(old)

    def _record(self, value: ir.Value, inferred: Sequence[Size | None] | None) -> None:
        """What is inferred here goes under the declared name too, and so reaches all that ONNX's inference reached."""
        declared = list(value.shape) if value.shape is not None else [None] * len(inferred or ())
        if inferred is None or len(inferred) != len(declared):
            inferred = [None] * len(declared)
        shape: list[Size] = []
        for axis, (given, found) in enumerate(zip(declared, inferred, strict=True)):
            if isinstance(given, int):
                shape.append(given)
            else:
                name = str(given.value) if given is not None and given.value else f"{value.name}:{axis}"
                self._named[name] = self._named.get(name, frozenset([name])) if found is None else found
                shape.append(self._named[name])
        self._shapes[value] = tuple(shape)

    def _inferred(self, node: ir.Node) -> Sequence[Size | None] | None:
        shapes = [self.shape(value) for value in node.inputs]
        if node.op_type == "Reshape" and node.inputs[1] in self._elements:
            return _reshaped(shapes[0], self._elements[node.inputs[1]])
        if node.op_type == "ConstantOfShape" and node.inputs[0] in self._elements:
            return self._elements[node.inputs[0]]
        if any(value and value.shape is None and not self.shape(value) for value in node.inputs):
            return None
        if node.op_type in _KEEPING_SHAPE:
            return shapes[0]
        if node.op_type in _BROADCASTING:
            return reduce(_broadcast, shapes)
        if node.op_type == "Expand" and node.inputs[1] in self._elements:
            return _broadcast(shapes[0], tuple(self._elements[node.inputs[1]]))
        if node.op_type == "Transpose":
            return [shapes[0][axis] for axis in node.attributes.get_ints("perm", ())] or shapes[0][::-1]
        if node.op_type in ("MatMul", "FusedMatMul") and min(map(len, shapes)) > 1:
            if any(each.value for name, each in node.attributes.items() if name not in ("alpha", "transB")):
                return None
            columns = shapes[1][-2 if node.attributes.get_int("transB") else -1]
            return (*_broadcast(shapes[0][:-2], shapes[1][:-2]), shapes[0][-2], columns)
        if node.op_type == "Concat" and shapes[0]:
            joined = node.attributes.get_int("axis", 0) % len(shapes[0])
            columns_of = enumerate(zip(*shapes, strict=False))
            return [None if axis == joined else reduce(_equated, sizes) for axis, sizes in columns_of]
        return None

    def _evaluated(self, node: ir.Node) -> Sequence[Any] | None:
        result, attributes = node.outputs[0], node.attributes
        if result.dtype not in (ir.DataType.INT64, ir.DataType.FLOAT) or len(self.shape(result)) > 1:
            return None
        given: list[Any] = [self._elements.get(value) for value in node.inputs if value]
        numbers = [self.number(value) for value in node.inputs]
        is_float, is_flat = result.dtype == ir.DataType.FLOAT, all(len(self.shape(each)) < 2 for each in node.inputs)
        match node.op_type, given if is_flat and None not in given else None:
            case "Shape", _ if shape := self.shape(node.inputs[0]):
                return shape[attributes.get_int("start") : attributes.get_int("end")]
            case "Reshape" | "Squeeze" | "Unsqueeze" | "Identity", [elements, *_]:
                return list(elements)
            case "Cast", [elements] if is_float or not any(isinstance(each, float) for each in elements):
                return list(elements)
            case "Concat", [*parts]:
                return [each for part in parts for each in part]
            case "Gather", [elements, [int(index)]] if -len(elements) <= index < len(elements):
                return [elements[index]]
            case "Slice", [elements, [int(start)], [int(end)], *rest] if numbers[4:] in ([], [1]) and len(rest) < 3:
                return list(elements[start:end])
            case kind, _ if kind in _ARITHMETIC and is_float and all(each and each > 0 for each in numbers):
                return [_ARITHMETIC[kind](*numbers)]
        # A size that is computed in another way is still the same size wherever it is read.
        return [frozenset([str(result.name)])] if not is_float and result.shape in ([], [1]) else None


def _equated(first: Size, second: Size) -> Size:
    return first if isinstance(first, int) else second if isinstance(second, int) else first | second


def _broadcast(first: Shape, second: Shape) -> Shape:
    pairs = zip_longest(reversed(first), reversed(second), fillvalue=1)
    return tuple(other if one == 1 else one if other == 1 else _equated(one, other) for one, other in pairs)[::-1]


def _reshaped(source: Shape, target: Sequence[Size]) -> Sequence[Size | None] | None:
    if not source:
        return [None if size in (0, -1) else size for size in target]
    sizes = [source[axis] if size == 0 and axis < len(source) else size for axis, size in enumerate(target)]
    match source, sizes:
        # (batch, length, -1, head size) splits heads, also where the graph computes the length anew.
        case [batch, length, int(width)], [rows, frozenset() as tokens, -1, int(head)] if same(batch, rows):
            if head > 0 and width % head == 0:
                return [batch, _equated(length, tokens), width // head, head]
    left, unmatched = [size for size in source if not isinstance(size, int)], []
    for axis, size in enumerate(sizes):
        if not isinstance(size, int):
            if twin := next((each for each in left if same(each, size)), None):
                left.remove(twin)
            else:
                unmatched.append(axis)
    before, after = (abs(math.prod(size for size in each if isinstance(size, int))) for each in (source, sizes))
    unmatched += [axis for axis, size in enumerate(sizes) if size == -1]
    if len(unmatched) == 1 and after and before % after == 0 and (not left or (len(left) == 1 and before == after)):
        found, size = left[0] if left else before // after, sizes[unmatched[0]]
        sizes[unmatched[0]] = found if size == -1 else _equated(found, size)
    return [None if size == -1 else size for size in sizes]
