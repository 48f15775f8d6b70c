"""Follows the elements of a graph's inputs through the nodes that only pick, move or scale them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import onnx

from onnxproof.core.case import Array
from onnxproof.core.graph_walk import all_graphs
from onnxproof.graphs.graph_file import GraphFile

_MOVING = {"ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"}
_MOVING |= {"Transpose", "Unsqueeze"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Scaler", "BatchNormalization"}
# These leave a range of values as it is.
_HANDING_ON = {"Cast", "CastLike", "Clip", "Dropout", "Identity", "Imputer", "Max", "Min", "Relu"}
FOLLOWED = _MOVING | _ARITHMETIC | _HANDING_ON | {"OneHotEncoder"}
_FOLDED = _MOVING | {"Add", "Sub", "Mul", "Div", "Neg", "Cast", "CastLike", "Constant", "Identity", "Shape", "Sqrt"}
MOST_ELEMENTS = 1 << 21


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """With tensors as arrays, also under the names that ONNX-ML has for them as lists."""
    values = {each.name.removesuffix("_as_tensor"): onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {
        name: onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        for name, value in values.items()
    }


def origin_of(elements: Array) -> Array:
    """The origin of an input whose elements have these numbers."""
    return np.stack(np.broadcast_arrays(elements, 1.0, 0.0, np.nan), axis=-1)


class Origins:
    """A value's origin has its shape, and a last axis of four: element, scale, offset and pivot.

    The value is `scale` times that element of the inputs plus `offset`. It is mirrored about the input value `pivot`
    unless that is NaN, and an element of -1 is unknown.
    """

    def __init__(self, graph: GraphFile, inputs: Mapping[str, Array], wanted: Collection[str]) -> None:
        self.found, self.constants = dict(inputs), dict[str, Array]()
        self._opsets = {each.domain: each.version for each in graph.model.opset_import}
        for tensor in (tensor for each in all_graphs(graph.model.graph) for tensor in each.initializer):
            if tensor.name in wanted and 0 < prod(tensor.dims) <= MOST_ELEMENTS:
                with suppress(ValueError, TypeError, KeyError):
                    stored = graph.stored.get(tensor.name)
                    self.constants[tensor.name] = stored.mapped() if stored else onnx.numpy_helper.to_array(tensor)

    def follow(self, node: onnx.NodeProto) -> None:
        """Nodes must come in order. A malformed one is left to the runtime, which will say what is wrong with it."""
        names = [name for name in node.input if name]
        with suppress(Exception), np.errstate(all="ignore"):
            if node.op_type == "Shape" and names[0] in self.found:
                self.constants |= self._evaluated(node, {names[0]: self.found[names[0]][..., 0]})
            elif node.op_type in _FOLDED and all(name in self.constants for name in names):
                self.constants |= self._evaluated(node, {})
            elif node.op_type in FOLLOWED and any(name in self.found for name in names):
                self.found |= self._moved(node) if node.op_type in _MOVING else {node.output[0]: self._changed(node)}

    def _evaluated(self, node: onnx.NodeProto, given: Mapping[str, Array]) -> dict[str, Array]:
        from onnx.reference import ReferenceEvaluator  # slow to import

        feeds = {name: given[name] if name in given else self.constants[name] for name in node.input if name}
        if node.op_type in _ARITHMETIC:
            _require_small(np.broadcast_shapes(*(each.shape for each in feeds.values())))
        elif node.op_type in ("Gather", "ArrayFeatureExtractor"):
            data, picks = feeds.values()
            _require_small([data.size // data.shape[attributes(node).get("axis", -bool(node.domain))], picks.size])
        inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, node.output))
        alone = onnx.helper.make_graph([node], "node", inputs, outputs)
        results = ReferenceEvaluator(alone, opsets=self._opsets).run(None, feeds)
        _require_small([sum(np.size(each) for each in results)])
        return dict(zip(node.output, map(np.asarray, results), strict=True))

    def _moved(self, node: onnx.NodeProto) -> dict[str, Array]:
        """Runs the node on the places of its operands' elements."""
        places, tables, start = {}, [], 0
        for name in dict.fromkeys(node.input if node.op_type == "Concat" else node.input[:1]):
            origin = self.found[name] if name in self.found else origin_of(np.full(self.constants[name].shape, -1))
            tables.append(origin.reshape(-1, 4))
            places[name] = np.arange(start, start := start + len(tables[-1])).reshape(origin.shape[:-1])
        return {name: np.concatenate(tables)[each] for name, each in self._evaluated(node, places).items()}

    def _changed(self, node: onnx.NodeProto) -> Array:
        index = next(index for index, name in enumerate(node.input) if name in self.found)
        origin, kind = self.found[node.input[index]], node.op_type
        if kind == "Cast" and onnx.helper.tensor_dtype_to_np_dtype(attributes(node)["to"]).kind == "b":
            raise ValueError("only a sign of the value is left")
        if kind in _HANDING_ON:
            return origin
        if kind == "OneHotEncoder":
            settings = attributes(node)
            return origin_of(
                np.full((*origin.shape[:-1], len(settings.get("cats_int64s") or settings["cats_strings"])), -1)
            )
        element, scale, offset, pivot = np.moveaxis(origin, -1, 0)
        if kind == "Abs":
            return np.stack([element, scale, offset, -offset / scale], axis=-1)
        others = [self.constants[name].astype(np.float64) for at, name in enumerate(node.input) if at != index]
        factor, shift = _factor_and_shift(node, index, others, element.ndim)
        _require_small(np.broadcast_shapes(element.shape, np.shape(factor), np.shape(shift)))
        return np.stack(np.broadcast_arrays(element, scale * factor, offset * factor + shift, pivot), axis=-1)


def _factor_and_shift(node: onnx.NodeProto, index: int, others: Sequence[Array], rank: int) -> tuple[Any, Any]:
    """What a node does to its input number `index`, given the `others`."""
    match node.op_type, index:
        case "Neg", _:
            return -1, 0
        case "Add", _:
            return 1, others[0]
        case "Sub", _:
            return (-1, others[0]) if index else (1, -others[0])
        case "Mul", _:
            return others[0], 0
        case "Div", 0:
            return 1 / others[0], 0
        case "Scaler", _:
            scale, offset = (np.array(attributes(node)[name]) for name in ("scale", "offset"))
            return scale, -offset * scale
        case "BatchNormalization", 0:
            gain, bias, mean, variance = (each.reshape(-1, *[1] * (rank - 2)) for each in others)
            factor = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
            return factor, bias - mean * factor
    raise ValueError("not a scaling")


def _require_small(shape: Sequence[int]) -> None:
    if prod(shape) > MOST_ELEMENTS:
        raise ValueError("too large to follow")
