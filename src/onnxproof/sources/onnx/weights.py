"""The weights of an original that is an ONNX model."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.wire import StoredTensor
from onnxproof.graphs.dequantising import float_form
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.weights import Constant, GraphWeight
from onnxproof.sources.weights import BatchNorm, Weight


def weights_of(graphs: Sequence[GraphFile]) -> list[Weight]:
    mapped = cache(lambda path: np.memmap(path, mode="r"))  # each map holds a file descriptor

    def values(weight: GraphWeight) -> Array:
        if weight.scaling or not isinstance(weight.codes, Constant):
            return weight.read().values
        if isinstance(stored := weight.codes.source, StoredTensor):
            return np.ndarray(stored.shape, stored.dtype, mapped(stored.path), stored.offset)
        return stored

    weights = []
    for graph in graphs:
        own = [Weight(x.names[0], values(x), aliases=x.names[1:]) for x in float_form(graph).weights.values()]
        weights += [*own, *_folded(graph, {each.key: each.values for each in own})]
    return weights


def _folded(graph: GraphFile, values: Mapping[str, Array]) -> Iterator[Weight]:
    kernels = {node.output[0]: node.input[1:] for node in graph.model.graph.node if node.op_type == "Conv"}
    for node in graph.model.graph.node:
        if node.op_type == "BatchNormalization" and node.input[0] in kernels:
            kernel, *bias = filter(None, kernels[node.input[0]])
            if {kernel, *bias, *node.input[1:]} <= values.keys():
                gain, shift, mean, variance = (values[name] for name in node.input[1:])
                epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1e-5)
                norm = BatchNorm(node.name or node.input[1], gain, shift, mean, variance, epsilon)
                yield from norm.folded_into(
                    kernel, values[kernel], (*bias, node.input[2])[0], values[bias[0]] if bias else 0
                )
