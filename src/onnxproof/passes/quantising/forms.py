"""Rewrites the nodes that read a weight, so that they read its codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxproof.core.case import Array
from onnxproof.core.options import Storage
from onnxproof.passes.quantising.layers import Layer, Reader
from onnxproof.passes.quantising.rounding import Rounded, packed
from onnxproof.passes.quantising.storage import grid_of

_MICROSOFT = "com.microsoft"
_MIDDLE_CODE = 128
_TABLE_BLOCKS = (128, 64, 32, 16)
# Lets the runtime multiply in integers, block by block. Without it, 8-bit weights are unpacked at every call.
_INTEGER_ARITHMETIC = 4


@dataclass(frozen=True)
class Range:
    """The values that an activation's 256 codes span."""

    low: float
    high: float

    @property
    def scale(self) -> float:
        return max(self.high - self.low, 1e-12) / 255

    @property
    def zero_point(self) -> int:
        return max(round(-self.low / self.scale), int(self.low < 0))


class Rewriter:
    """Edits one model. Constants go to the main graph, where the branches of a merged decoder share them."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._numbers = model, count()
        self._constants: dict[tuple[str, str], ir.Value] = {}
        self._rounded_activations: dict[tuple[object, ir.Value], Sequence[ir.Value]] = {}

    def constant(self, name: str, values: Any, of: str = "") -> ir.Value:
        """One for each name and layer key."""
        if (name, of) not in self._constants:
            free = f"{name}_{next(self._numbers)}" if name in self._model.graph.initializers else name
            value = self._constants[name, of] = ir.val(free, const_value=ir.Tensor(np.asarray(values), name=free))
            self._model.graph.register_initializer(value)
        return self._constants[name, of]

    def new(self, beside: ir.Node, operator: str, *inputs: ir.Value, outputs: int = 1, **settings: Any) -> ir.Node:
        """A node in no graph yet, which belongs to the same module as `beside`."""
        name = f"{beside.name or ''}_{operator}_{next(self._numbers)}"
        results = [ir.val(f"{name}:{index}") for index in range(outputs)]
        domain = _MICROSOFT if operator == "MatMulNBits" else ""
        if domain:
            self._model.opset_imports.setdefault(domain, 1)
        metadata = dict(beside.metadata_props)
        return ir.node(operator, inputs, settings, domain=domain, outputs=results, name=name, metadata_props=metadata)

    def before(self, node: ir.Node, operator: str, *inputs: ir.Value, **settings: Any) -> ir.Value:
        node.prepend(made := self.new(node, operator, *inputs, **settings))
        return made.outputs[0]

    def store(self, layer: Layer, reader: Reader, storage: Storage, codes: Rounded, given: Range | None) -> None:
        """`given` is the range of the reader's input, which only `int8-static` needs."""
        node = reader.node
        if reader.use == "lookup":
            self.replace(node, self._lookup(layer, node, codes))
        elif storage == "int8-static":
            assert given
            self._static(layer, reader, codes, given)
        elif reader.use == "convolution":
            node.replace_input_with(1, self._kernel(layer, node, codes))
        else:
            result = (
                self._dynamic(layer, node, codes)
                if storage == "int8"
                else self._weight_only(layer, node, storage, codes)
            )
            self.replace(node, self.before(node, "Add", result, bias) if (bias := _bias(node)) else result)

    def _own(self, layer: Layer, suffix: str, values: Array) -> ir.Value:
        return self.constant(f"{layer.name}_{suffix}", values, layer.key)

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        maker = result.producer()
        assert maker and node.graph
        maker.name = node.name
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], node.outputs, [result])

    def _lookup(self, layer: Layer, node: ir.Node, codes: Rounded) -> ir.Value:
        """In standard operators, since some browsers' builds lack GatherBlockQuantized."""
        ids = _input(node, 1)
        rows = self.before(node, "Gather", self._own(layer, "quantized", codes.codes), ids)
        centred = self._centred(node, rows)
        return self.before(
            node, "Mul", centred, self.before(node, "Gather", self._own(layer, "scale", codes.scales), ids)
        )

    def _dynamic(self, layer: Layer, node: ir.Node, codes: Rounded) -> ir.Value:
        place = node.graph, _input(node, 0)
        if place not in self._rounded_activations:
            node.prepend(rounding := self.new(node, "DynamicQuantizeLinear", place[1], outputs=3))
            self._rounded_activations[place] = rounding.outputs
        left, left_scale, left_zero = self._rounded_activations[place]
        product = self.before(node, "MatMulInteger", left, self._own(layer, "quantized", _signed(codes).T), left_zero)
        scales = self.before(node, "Mul", left_scale, self._own(layer, "scale", codes.scales.ravel()))
        return self.before(node, "Mul", self.before(node, "Cast", product, to=1), scales)

    def _weight_only(self, layer: Layer, node: ir.Node, storage: Storage, codes: Rounded) -> ir.Value:
        (rows, width), grid, left = layer.matrix.shape, grid_of(storage, layer.uses), _input(node, 0)
        block = grid.block or next((each for each in _TABLE_BLOCKS if width % each == 0), 0)
        if storage == "w8" or not block:
            return self.before(node, "MatMul", left, self._unpacked(layer, node, codes))
        if grid.block:
            stored = [self._own(layer, f"Q{grid.bits}", packed(codes.codes.reshape(rows, -1, block), grid.bits))]
            stored += [self._own(layer, "scales", codes.scales)]
            stored += [self._own(layer, "zero_points", packed(codes.zero_points, grid.bits))] * grid.asymmetric
        else:  # the table that is looked up too; a runtime reshapes it once, when it loads the graph
            shape = self._own(layer, "blocks", np.array([rows, width // block, block]))
            stored = [self.before(node, "Reshape", self._own(layer, "quantized", codes.codes), shape)]
            stored += [self._own(layer, "scales", codes.scales.repeat(width // block, 1))]
        settings = {"bits": grid.bits, "block_size": block, "accuracy_level": _INTEGER_ARITHMETIC}
        return self.before(node, "MatMulNBits", left, *stored, K=width, N=rows, **settings)

    def _unpacked(self, layer: Layer, node: ir.Node, codes: Rounded) -> ir.Value:
        """A runtime works these out once, when it loads the graph. A DequantizeLinear would round activations too."""
        centred = self._centred(node, self._own(layer, "quantized", codes.codes))
        return self.before(
            node, "Transpose", self.before(node, "Mul", centred, self._own(layer, "scale", codes.scales))
        )

    def _kernel(self, layer: Layer, node: ir.Node, codes: Rounded) -> ir.Value:
        """A runtime works it out once, when it loads the graph.

        Between two roundings, ONNX Runtime would then quantise it again, and more coarsely.
        """
        stored = self._own(layer, "quantized", codes.codes.reshape(layer.values.shape))
        may_be_rounded = any(each.op_type != "Add" for each in activated(node).consumers())
        if not (is_rounded(node.inputs[0]) and may_be_rounded):
            scales = self._own(layer, "scale", codes.scales.reshape(-1, *[1] * (layer.values.ndim - 1)))
            return self.before(node, "Mul", self._centred(node, stored), scales)
        scales, zeros = (
            self._own(layer, "scale", codes.scales.ravel()),
            self._own(layer, "zero_point", codes.zero_points.ravel()),
        )
        return self.before(node, "DequantizeLinear", stored, scales, zeros, axis=0)

    def _centred(self, node: ir.Node, codes: ir.Value) -> ir.Value:
        middle = self.constant("middle_code", np.float32(_MIDDLE_CODE))
        return self.before(node, "Sub", self.before(node, "Cast", codes, to=ir.DataType.FLOAT), middle)

    def _static(self, layer: Layer, reader: Reader, codes: Rounded, given: Range) -> None:
        node, scales = reader.node, codes.scales.ravel()
        if not is_rounded(left := _input(node, 0)):
            if (node.graph, left) not in self._rounded_activations:
                node.prepend(pair := self.rounding(node, left, given))
                self._rounded_activations[node.graph, left] = pair[-1].outputs
            node.replace_input_with(0, self._rounded_activations[node.graph, left][0])
        is_kernel = reader.use == "convolution"
        stored = self._own(
            layer, "quantized", _signed(codes).reshape(layer.values.shape) if is_kernel else _signed(codes).T
        )
        parameters = self._own(layer, "scale", scales), self._own(layer, "zero_point", np.zeros(len(scales), np.int8))
        weight, bias = self.before(node, "DequantizeLinear", stored, *parameters, axis=int(not is_kernel)), _bias(node)
        if not is_kernel:
            result = self.before(node, "MatMul", _input(node, 0), weight)
            self.replace(node, self.before(node, "Add", result, bias) if bias else result)
            return
        node.replace_input_with(1, weight)
        if bias and bias.const_value is not None:
            steps = scales * _scale_of(_input(node, 0))
            whole = np.rint(bias.const_value.numpy() / steps.astype(np.float64))
            if abs(whole).max() < 2**31:  # a channel whose kernel is next to nothing has too fine a step
                place = str(next(self._numbers))
                stored = self.constant(f"{bias.name}_quantized", whole.astype(np.int32), place)
                scale = self.constant(f"{bias.name}_scale", steps, place)
                node.replace_input_with(2, self.before(node, "DequantizeLinear", stored, scale, axis=0))

    def rounding(self, beside: ir.Node, value: ir.Value, span: Range) -> list[ir.Node]:
        """A QuantizeLinear and its DequantizeLinear, in no graph yet."""
        place = str(next(self._numbers))
        scale = self.constant(f"{value.name}_scale", np.float32(span.scale), place)
        zero_point = self.constant(f"{value.name}_zero_point", np.uint8(span.zero_point), place)
        quantise = self.new(beside, "QuantizeLinear", value, scale, zero_point)
        return [quantise, self.new(beside, "DequantizeLinear", quantise.outputs[0], scale, zero_point)]

    def join_in_integers(self, node: ir.Node, ranges: Mapping[str, Range]) -> None:
        """Round the result of a sum or a pooling, if all its inputs are rounded for some reader anyway."""
        inputs = [self._rounded_activations.get((node.graph, each), [each])[0] for each in node.inputs if each]
        if all(map(is_rounded, inputs)):
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)
            self.round_result(node, ranges)

    def round_result(self, node: ir.Node, ranges: Mapping[str, Range]) -> None:
        """Round what a node gives, for all its readers: a runtime computes in integers only between two roundings."""
        value = activated(node)
        maker, readers = value.producer(), list(value.uses())
        if maker and (span := ranges.get(str(value.name))) and not value.is_graph_output():
            maker.append(pair := self.rounding(maker, value, span))
            for reader, index in readers:
                reader.replace_input_with(index, pair[-1].outputs[0])


def activated(node: ir.Node) -> ir.Value:
    """A node's result, after the ReLU or clip that is its only reader."""
    readers = node.outputs[0].consumers()
    is_followed = len(readers) == 1 and readers[0].op_type in ("Relu", "Clip") and not node.outputs[0].is_graph_output()
    return readers[0].outputs[0] if is_followed else node.outputs[0]


def is_rounded(value: ir.Value | None) -> bool:
    maker = value.producer() if value else None
    return bool(maker and maker.op_type == "DequantizeLinear" and not _input(maker, 0).is_initializer())


def _scale_of(rounded: ir.Value) -> Array:
    maker = rounded.producer()
    scale = None if maker is None else _input(maker, 1).const_value
    assert isinstance(scale, ir.Tensor)
    return scale.numpy()


def _input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value
    return value


def _bias(node: ir.Node) -> ir.Value | None:
    return node.inputs[2] if len(node.inputs) > 2 else None


def _signed(codes: Rounded) -> Array:
    signed: Array = (codes.codes - codes.zero_points).view(np.int8)
    return signed
