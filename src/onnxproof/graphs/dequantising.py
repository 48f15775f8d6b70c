"""Finds a graph's float form, by reading how each quantised operator stores its weight and what it computes."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import isclose, prod
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto
from onnx.helper import get_attribute_value, make_node

from onnxproof.core.graph_walk import subgraphs
from onnxproof.graphs.float_form import FloatForm, first_output
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.weights import Constant, GraphWeight, Packed, Scaling

_FLOAT32 = np.dtype(np.float32)
_WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
_NARROW_FLOATS = ("FLOAT8", "FLOAT4")
_FEWEST_ELEMENTS = 8  # smaller float tensors are an operator's settings
_MOVING = ("Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# Parts of the names of operators that compute on codes.
_QUANTISED = ("Quantize", "Integer", "QLinear", "QOrdered", "QGemm", "QEmbed", "QMoE", "NBits", "Bnb4", "Fp4", "FpQ4")
_BEFORE_ACTIVATIONS = ("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "Sum")
_RELU6 = 6.0


class _UnknownFormError(Exception):
    """An operator is used in a way that has no float form here."""


def float_form(file: GraphFile) -> FloatForm:
    form = FloatForm(file)
    _Scope(form, file.model.graph, count(), ChainMap()).read()
    return form


class _Scope:
    """One graph or subgraph while it is read. It sees the constants of those around it."""

    def __init__(
        self, form: FloatForm, graph: onnx.GraphProto, numbers: Iterator[int], outer: ChainMap[str, TensorProto]
    ) -> None:
        self.form, self.graph, self.numbers, self.number = form, graph, numbers, next(numbers)
        self.tensors = outer.new_child({tensor.name: tensor for tensor in graph.initializer})
        self.makers = {name: node for node in graph.node for name in node.output if name}
        self.before: dict[str, list[NodeProto]] = {}  # what a node's float form needs, by its output
        self.readers: dict[str, list[NodeProto]] = {}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self.tensors[first_output(node)] = node.attribute[0].t
            for name in node.input:
                self.readers.setdefault(name, []).append(node)

    def read(self) -> None:
        for node in self.graph.node:
            for inner in subgraphs(node):
                _Scope(self.form, inner, self.numbers, self.tensors).read()
            if node.op_type in _FORMS:
                try:
                    self.edit(node, *_FORMS[node.op_type](self, node))
                except (_UnknownFormError, LookupError, ValueError, TypeError):
                    self._note_obstacle(node)
            elif any(part in node.op_type for part in _QUANTISED):
                self._note_obstacle(node)
        for node in self.graph.node:
            for each in self.form.edits.get((self.number, first_output(node)), [node]):
                for name in each.input:
                    self._note_plain_weight(name, node)

    def _note_obstacle(self, node: NodeProto) -> None:
        self.form.obstacles.add(node.op_type)
        if self._place_for(node) not in self.form.weights:
            sizes = {
                name: prod(self.tensors[name].dims) for name in map(self.origin, node.input) if name in self.tensors
            }
            self.form.unread |= dict(sorted(sizes.items(), key=lambda entry: entry[1])[-1:])

    def _place_for(self, reader: NodeProto) -> str:
        return f"{self.number}/{first_output(reader)}/weight"

    def _note_plain_weight(self, name: str, reader: NodeProto) -> None:
        tensor = self.tensors.get(name)
        if tensor is None or name in self.form.weights or prod(tensor.dims) < _FEWEST_ELEMENTS:
            return
        with suppress(_UnknownFormError):
            codes = self.constant(name)
            if codes.dtype.name in _WIDE_FLOATS:
                self.form.weights[name] = GraphWeight(
                    self.form.file.path.name, name, _names(name, reader), codes, codes.dtype
                )

    def edit(self, node: NodeProto, *nodes: NodeProto) -> None:
        if nodes:
            nodes = (*self.before.pop(first_output(node), ()), *nodes)
            nodes[-1].name = node.name
            for each in nodes:  # diagnosis finds a node's module by these
                each.metadata_props.extend(node.metadata_props)
            self.form.edits[self.number, first_output(node)] = list(nodes)

    def origin(self, name: str) -> str:
        """The value of which this one is a reshaped or picked part."""
        seen = set()  # a damaged graph may have a cycle
        while name in self.makers and self.makers[name].op_type in _MOVING and name not in seen:
            seen.add(name)
            name = self.makers[name].input[0]
        return name

    def before_casts(self, name: str) -> str:
        """A converter to float16 casts a value for a node that it leaves in float32, and the result back."""
        node = self.makers.get(name)
        return str(node.input[0]) if node and node.op_type == "Cast" else name

    def constant(self, name: str) -> Constant:
        if (tensor := self.tensors.get(name)) is not None:
            try:
                stored = self.form.file.stored.get(tensor.name)
                return Constant(stored or onnx.numpy_helper.to_array(tensor), tuple(tensor.dims))
            except (ValueError, TypeError, KeyError) as error:
                raise _UnknownFormError from error
        node = self.makers.get(name)
        if node is None or self.origin(name) not in self.tensors or (inner := self.constant(node.input[0])).axes:
            raise _UnknownFormError
        if node.op_type == "Identity":
            return inner
        if node.op_type == "Reshape":
            sizes = self.constant(node.input[1]).rows().tolist()
            return replace(inner, shape=np.broadcast_to(0, inner.shape).reshape(sizes).shape)
        if node.op_type == "Transpose" and inner.shape == inner.source.shape:
            axes = tuple(_setting(node, "perm", range(len(inner.shape))[::-1]))
            return Constant(inner.source, tuple(inner.shape[axis] for axis in axes), axes)
        raise _UnknownFormError

    def scale_of(self, codes: str) -> str:
        """The scale with which an activation was quantised."""
        maker = self.makers[self.origin(codes)]
        return str(maker.output[1] if maker.op_type == "DynamicQuantizeLinear" else maker.input[1])

    @cached_property
    def makers_of_relu6(self) -> set[str]:
        """The operators whose results are somewhere quantised to a range of exactly 0 to 6."""
        rounding = (node for node in self.graph.node if node.op_type == "QuantizeLinear")
        capped = (
            node for node in rounding if isclose(_top_of_absorbed_activation(self, node) or 0, _RELU6, rel_tol=1e-5)
        )
        return {self.makers[node.input[0]].op_type for node in capped}

    def scaling(self, scale: str, zero_point: str, axis: int, block: int = 0) -> Scaling:
        return Scaling(self.constant(scale), self.constant(zero_point) if zero_point else 0, axis, block)

    def quantised(self, reader: NodeProto, name: str, scaling: Scaling, codes: Constant | Packed | None = None) -> str:
        """Note a quantised weight, and return the name of its float form."""
        place, dtype = self._place_for(reader), scaling.scale.dtype
        names = _names(self.origin(name), reader)
        weight = GraphWeight(self.form.file.path.name, place, names, codes or self.constant(name), dtype, scaling)
        weight.read(0, 1)  # scales of a shape that does not fit raise here
        self.form.weights[place] = weight
        return place


def _names(tensor: str, reader: NodeProto) -> tuple[str, ...]:
    """TorchScript's exporter renames a transposed weight, and leaves its module's path in the node's name."""
    module = list(filter(None, reader.name.split("/")[:-1]))
    is_product = "MatMul" in reader.op_type or reader.op_type == "Gemm"
    return (tensor, ".".join([*module, "weight"])) if module and is_product else (tensor,)


def _setting(node: NodeProto, name: str, default: Any) -> Any:
    return next((get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _inputs(node: NodeProto, count: int) -> list[str]:
    return [*node.input, *[""] * count][:count]


def _like(node: NodeProto, operator: str, inputs: Sequence[str], domain: str = "") -> NodeProto:
    """Another operator with the node's outputs and settings."""
    return NodeProto(op_type=operator, domain=domain, input=inputs, output=node.output, attribute=node.attribute)


def _handing_on(name: str, node: NodeProto) -> list[NodeProto]:
    return [make_node("Identity", [name], node.output[:1])]


def _number(value: float, name: str, dtype: np.dtype[np.generic] = _FLOAT32) -> NodeProto:
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(value, dtype)))


def _product(node: NodeProto, left: str, right: str, bias: str) -> list[NodeProto]:
    if not bias:
        return [make_node("MatMul", [left, right], node.output)]
    product = f"{first_output(node)}/product"
    return [make_node("MatMul", [left, right], [product]), make_node("Add", [product, bias], node.output)]


def _activation(scope: _Scope, reader: NodeProto, codes: str, scale: str, zero_point: str) -> str:
    """The float form of an activation. If it is read with another scale or zero point than its own, it is as wrong."""
    maker = scope.makers[scope.origin(codes)]
    own_scale, own_zero = maker.output[1:] if maker.op_type == "DynamicQuantizeLinear" else _inputs(maker, 3)[1:]
    if (scale, zero_point) == (own_scale, own_zero):
        return codes
    nodes: list[NodeProto] = []

    def computed(operator: str, *inputs: str, **settings: Any) -> str:
        nodes.append(make_node(operator, inputs, [f"{first_output(reader)}/{codes}/{len(nodes)}"], **settings))
        return first_output(nodes[-1])

    own, used = (
        computed("Cast", x, to=1) if x else computed("Constant", value_float=0.0) for x in (own_zero, zero_point)
    )
    offset = computed("Mul", computed("Sub", own, used), scale)
    result = computed("Add", computed("Mul", codes, computed("Div", scale, own_scale)), offset)
    scope.before.setdefault(first_output(reader), []).extend(nodes)
    return result


def _dynamic_quantize(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    """The operator stays for its scale and zero point, in case anything still reads those."""
    measuring = make_node(node.op_type, node.input, [f"{node.output[0]}/codes", *node.output[1:]])
    return [measuring, *_handing_on(node.input[0], node)]


def _quantize(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    """A static quantiser drops a ReLU or ReLU6 whose work the range of the codes does, so that is put back."""
    top = _top_of_absorbed_activation(scope, node)
    if top is None:
        return _handing_on(node.input[0], node)
    kind, dtype = scope.makers[node.input[0]].op_type, scope.constant(node.input[1]).dtype
    # A layer that calibration never drove to 6 has a lower top, so its like in the graph tell which it was.
    if top > _RELU6 * (1 + 1e-5) or kind not in scope.makers_of_relu6:
        return [make_node("Relu", node.input[:1], node.output)]
    low, high = f"{first_output(node)}/low", f"{first_output(node)}/high"
    return [
        _number(0, low, dtype),
        _number(_RELU6, high, dtype),
        make_node("Clip", [node.input[0], low, high], node.output),
    ]


def _top_of_absorbed_activation(scope: _Scope, node: NodeProto) -> float | None:
    """The top of the codes' range, if that starts at 0 where a layer could give negative values."""
    values, scale, zero_point = _inputs(node, 3)
    maker = scope.makers.get(values)
    if maker is None or maker.op_type not in _BEFORE_ACTIVATIONS or not {scale, zero_point} <= scope.tensors.keys():
        return None
    scales, points = scope.constant(scale).rows(), scope.constant(zero_point).rows()
    if points.size > 1 or points.dtype.kind not in "iu" or points.item() != np.iinfo(points.dtype).min:
        return None
    return float(scales.item() * (np.iinfo(points.dtype).max - points.item()))


def _dequantize(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    codes, scale, zero_point = _inputs(node, 3)
    if scope.origin(codes) not in scope.tensors:
        return _handing_on(_activation(scope, node, codes, scale, zero_point), node)
    scaling = scope.scaling(scale, zero_point, _setting(node, "axis", 1), _setting(node, "block_size", 0))
    with suppress(_UnknownFormError):
        return _handing_on(scope.quantised(node, codes, scaling), node)
    _pick_from_float_table(scope, codes, scaling)
    return _handing_on(codes, node)


def _pick_from_float_table(scope: _Scope, codes: str, scaling: Scaling) -> None:
    """For rows that are picked from a table before they are dequantised."""
    if prod(scaling.scale.shape) > 1:
        raise _UnknownFormError
    origin, picking = scope.origin(codes), scope.makers[codes]
    while picking.input[0] != origin:
        picking = scope.makers[picking.input[0]]
    table = scope.quantised(picking, origin, scaling)
    scope.edit(picking, _like(picking, picking.op_type, [table, *picking.input[1:]]))


def _cast(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    """Where a dequantisation is written out, it begins with a cast. Weights in a narrow float type may need no more."""
    tensor, picking = scope.tensors.get(node.input[0]), scope.makers.get(node.input[0])
    kind = TensorProto.DataType.Name(tensor.data_type) if tensor else ""
    with suppress(_UnknownFormError, LookupError, ValueError):
        if picking and picking.op_type == "Gather":
            _scaled_rows(scope, picking, node)
        elif kind.startswith(("INT8", "UINT8", "INT4", "UINT4", *_NARROW_FLOATS)):
            _scaled_codes(scope, node)
            return []
    if not kind.startswith(_NARROW_FLOATS):
        return []
    weight = scope.quantised(node, node.input[0], Scaling(Constant(np.ones((), _FLOAT32), ())))
    return [_like(node, "Cast", [weight])]


def _scaled_codes(scope: _Scope, cast: NodeProto) -> None:
    """Codes that are perhaps centred, and then multiplied by one scale or by one for each index of an axis."""
    [scaled], zero_point = scope.readers[first_output(cast)], ""
    if scaled.op_type == "Sub":
        zero_point, [scaled] = scaled.input[1], scope.readers[first_output(scaled)]
    shape = scope.constant(scaled.input[1]).shape
    axes = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
    if scaled.op_type != "Mul" or len(axes) > 1:
        raise _UnknownFormError
    weight = scope.quantised(cast, cast.input[0], scope.scaling(scaled.input[1], zero_point, next(iter(axes), 0)))
    scope.edit(scaled, *_handing_on(weight, scaled))


def _scaled_rows(scope: _Scope, picking: NodeProto, cast: NodeProto) -> None:
    """A table with a scale for each row: codes and scales are picked alike, and the codes are centred and scaled."""
    [centring] = scope.readers[first_output(cast)]
    [scaled] = scope.readers[first_output(centring)]
    scales, (table, ids) = scope.makers[scope.before_casts(scaled.input[1])], picking.input
    is_known = (centring.op_type, scaled.op_type, scales.op_type, scales.input[1]) == ("Sub", "Mul", "Gather", ids)
    if (
        not is_known
        or scope.constant(table).dtype != np.uint8
        or _setting(picking, "axis", 0)
        or _setting(scales, "axis", 0)
    ):
        raise _UnknownFormError
    weight = scope.quantised(picking, table, scope.scaling(scope.before_casts(scales.input[0]), centring.input[1], 0))
    rows = f"{first_output(scaled)}/rows"
    scope.edit(
        scaled,
        make_node("Gather", [weight, ids], [rows]),
        make_node("Cast", [rows], scaled.output, to=_setting(cast, "to", 1)),
    )
    scope.edit(scales, _number(1, first_output(scales)))


def _integer_product(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    """The weight's scale comes later: the result is cast, and multiplied by the product of both scales."""
    left, right, left_zero, right_zero = _inputs(node, 4)
    [cast] = scope.readers[first_output(node)]
    [scaled] = scope.readers[first_output(cast)]
    [scales] = (scope.makers[name] for name in scaled.input if name != first_output(cast))
    if (cast.op_type, scaled.op_type, scales.op_type) != ("Cast", "Mul", "Mul"):
        raise _UnknownFormError
    if scope.origin(left) in scope.tensors:
        left_scale, right_scale = scales.input
        _pick_from_float_table(scope, left, scope.scaling(left_scale, left_zero, 0))
    else:
        left_scale, right_scale = sorted(
            scales.input, key=lambda name: (name != scope.scale_of(left), name in scope.tensors)
        )
        left = _activation(scope, node, left, left_scale, left_zero)
    is_convolution = node.op_type == "ConvInteger"
    if scope.origin(right) in scope.tensors:
        right = scope.quantised(node, right, scope.scaling(right_scale, right_zero, 0 if is_convolution else -1))
    else:
        right = _activation(scope, node, right, right_scale, right_zero)
    scope.edit(scales, _number(1, first_output(scales)))
    return [_like(node, "Conv" if is_convolution else "MatMul", [left, right])]


def _dynamic_product(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    left, right, scale, zero_point, bias = _inputs(node, 5)
    return _product(node, left, scope.quantised(node, right, scope.scaling(scale, zero_point, -1)), bias)


def _product_to_float(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    left, right, left_scale, scale, left_zero, zero_point, bias = _inputs(node, 7)
    left = _activation(scope, node, left, left_scale, left_zero)
    return _product(node, left, scope.quantised(node, right, scope.scaling(scale, zero_point, -1)), bias)


def _attention(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    hidden, codes, bias, hidden_scale, scale, mask, hidden_zero, zero_point, past = _inputs(node, 9)
    hidden = _activation(scope, node, hidden, hidden_scale, hidden_zero)
    weight = scope.quantised(node, codes, scope.scaling(scale, zero_point, -1))
    return [_like(node, "Attention", [hidden, weight, bias, mask, past], node.domain)]


def _in_blocks(scope: _Scope, node: NodeProto, names: Sequence[str], shape: tuple[int, int], bits: int) -> str:
    """A matrix whose rows are packed in bytes, with a scale for each block of a row."""
    codes, scale, zero_point = names
    block = _setting(node, "block_size", 128)
    blocks = (shape[0], -(-shape[1] // block))
    point: Constant | Packed | int = 1 << (bits - 1)
    if zero_point:
        given = scope.constant(zero_point)
        point = Packed(given, bits, blocks) if given.dtype == np.uint8 else replace(given, shape=blocks)
    scaling = Scaling(replace(scope.constant(scale), shape=blocks), point, 1, block)
    return scope.quantised(node, codes, scaling, Packed(scope.constant(codes), bits, shape))


def _block_product(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    left, *stored, group_index, bias = _inputs(node, 6)
    if group_index:
        raise _UnknownFormError
    weight = _in_blocks(
        scope, node, stored, (_setting(node, "N", 0), _setting(node, "K", 0)), _setting(node, "bits", 4)
    )
    right = f"{first_output(node)}/transposed"
    return [make_node("Transpose", [weight], [right]), *_product(node, left, right, bias)]


def _block_gather(scope: _Scope, node: NodeProto) -> list[NodeProto]:
    table, ids, scale, zero_point = _inputs(node, 4)
    codes, bits = scope.constant(table), _setting(node, "bits", 4)
    if codes.dtype == np.uint8:
        rows, packed = codes.shape
        weight = _in_blocks(scope, node, (table, scale, zero_point), (rows, packed * 8 // bits), bits)
    else:
        axis, block = _setting(node, "quantize_axis", 1), _setting(node, "block_size", 128)
        weight = scope.quantised(node, table, scope.scaling(scale, zero_point, axis, block))
    return [make_node("Gather", [weight, ids], node.output, axis=_setting(node, "gather_axis", 0))]


def _weight_alone(axis: Callable[[NodeProto], int]) -> Callable[[_Scope, NodeProto], list[NodeProto]]:
    """For an operator whose result is codes too. Its weight can be audited, though it has no float form."""

    def note(scope: _Scope, node: NodeProto) -> list[NodeProto]:
        codes, scale, zero_point = node.input[3:6]
        scope.quantised(node, codes, scope.scaling(scale, zero_point, axis(node)))
        raise _UnknownFormError

    return note


# Each gives the nodes that take an operator's place, or none to leave it.
_FORMS: dict[str, Callable[[_Scope, NodeProto], list[NodeProto]]] = {
    "Cast": _cast,
    "ConvInteger": _integer_product,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "DynamicQuantizeMatMul": _dynamic_product,
    "GatherBlockQuantized": _block_gather,
    "MatMulInteger": _integer_product,
    "MatMulIntegerToFloat": _product_to_float,
    "MatMulNBits": _block_product,
    "QAttention": _attention,
    "QGemm": _weight_alone(lambda node: 0 if _setting(node, "transB", 0) else 1),
    "QLinearConv": _weight_alone(lambda node: 0),
    "QLinearMatMul": _weight_alone(lambda node: -1),
    "QuantizeLinear": _quantize,
}
