"""The layers of a graph that can be quantised: matrix products, convolutions and embedding tables."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from onnxproof.core.case import Array
from onnxproof.core.graph_names import LOGITS_TO_KEEP
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.inspection import FIRST_IR_WITH_DEFAULTS, default_inputs

Use = Literal["product", "convolution", "lookup"]
_FEW_CHANNELS = 4  # first and depthwise layers: small, and the most sensitive
_NARROWEST = 8
_HASHED_ROWS = 256


@dataclass(frozen=True)
class Reader:
    """A node that uses a weight."""

    node: ir.Node
    use: Use

    @property
    def module(self) -> str:
        """As exporters put it in the node's name."""
        return ".".join(filter(None, (self.node.name or "").split("/")[:-1]))

    @property
    def shared_rows(self) -> ir.Value | None:
        """For an expert's product: the rows of all experts, of which it gets a share."""
        maker = rows.producer() if self.use == "product" and (rows := self.node.inputs[0]) else None
        is_share = maker and maker.op_type == "Split" and not maker.attributes.get_int("axis", 0)
        sizes = maker.inputs[1] if maker and is_share and len(maker.inputs) > 1 else None
        return maker.inputs[0] if maker and sizes and not sizes.is_initializer() else None


@dataclass
class Layer:
    """One weight, with a row for each output channel or token. Its `key` is the same in every graph that holds it."""

    key: str
    name: str
    values: Array
    readers: list[Reader] = field(default_factory=list)

    @property
    def uses(self) -> set[Use]:
        return {reader.use for reader in self.readers}

    @property
    def matrix(self) -> Array:
        return self.values.reshape(len(self.values), -1)


def load_graph(path: Path) -> ir.Model:
    """The model, with each weight as an initializer that is no input, and mapped from where it is stored."""
    file, mapped = read_graph(path), cache(lambda path: np.memmap(path, mode="r"))
    model = ir.from_proto(file.model)

    def tensor(name: str) -> ir.Tensor[Array]:
        stored = file.stored[name]
        return ir.Tensor(np.ndarray(stored.shape, stored.dtype, mapped(stored.path), stored.offset), name=name)

    for graph in model.graphs():
        for name in graph.initializers.keys() & file.stored.keys():
            graph.initializers[name].const_value = tensor(name)
        for node in graph:
            for key, each in list(node.attributes.items()):
                if isinstance(each.value, ir.ExternalTensor) and each.value.name:
                    node.attributes[key] = ir.AttrTensor(key, tensor(each.value.name))
    settings = {*default_inputs(file), LOGITS_TO_KEEP}
    for weight in [each for each in model.graph.inputs if each.is_initializer() and each.name not in settings]:
        model.graph.inputs.remove(weight)
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_DEFAULTS)  # before it, every weight must be an input
    return LiftConstantsToInitializersPass(size_limit=_NARROWEST**2)(model).model


def layers_of(model: ir.Model) -> dict[str, Layer]:
    """By key, in the order of their first use. A table and its transposed copy are one layer."""
    found: dict[ir.Node, tuple[ir.Value, Array, Use]] = {}
    for weight in (value for graph in model.graphs() for value in graph.initializers.values()):
        if weight.const_value is not None and weight.const_value.dtype == ir.DataType.FLOAT:
            uses = list(_uses(weight, weight.const_value.numpy()))
            # Any other reader would keep a float copy.
            if all(uses) and not (weight.is_graph_output() or weight.is_graph_input()):
                found |= {node: (weight, values, use) for node, values, use in filter(None, uses)}
    layers: dict[str, Layer] = {}
    for node in (node for node in model.graph.all_nodes() if node in found):
        weight, values, use = found[node]
        key, name = _key(values), str(weight.name).removesuffix("_transposed")
        layers.setdefault(key, Layer(key, name, values)).readers.append(Reader(node, use))
    return layers


def _uses(value: ir.Value, values: Array) -> Iterator[tuple[ir.Node, Array, Use] | None]:
    """Each node that reads a weight, with the weight turned to rows. None for one that cannot be quantised."""
    for node, index in value.uses():
        is_matrix, setting = values.ndim == 2, node.attributes.get_int
        if node.op_type == "Identity":
            yield from _uses(node.outputs[0], values)
        elif node.op_type == "Transpose" and is_matrix and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0):
            yield from _uses(node.outputs[0], values.T)
        elif node.op_type in ("Conv", "FusedConv") and index == 1 and values.shape[1] > _FEW_CHANNELS:
            yield node, values, "convolution"
        elif is_matrix and index == 1 and _is_product(node):
            turned = values if setting("transB", 0) else values.T
            yield (node, turned, "product") if turned.shape[1] >= _NARROWEST else None
        elif is_matrix and (node.op_type, index, setting("axis", 0)) == ("Gather", 0, 0):
            yield (node, values, "lookup") if values.shape[1] >= _NARROWEST else None
        else:
            yield None


def _is_product(node: ir.Node) -> bool:
    factors = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    is_plain = all(factor == 1 for factor in factors) and not node.attributes.get_int("transA", 0)
    return node.op_type in ("MatMul", "Gemm") and is_plain


def _key(values: Array) -> str:
    """From the sums of the bits of each row and column, which need no transposed copy."""
    bits = values.reshape(len(values), -1).view(np.uint32)
    digest = hashlib.sha256(bits[:: -(-len(bits) // _HASHED_ROWS), :_HASHED_ROWS].tobytes())
    for axis in (0, 1):
        digest.update(bits.sum(axis, dtype=np.uint32))
    return f"{digest.hexdigest()[:32]}-{'x'.join(map(str, values.shape))}"
