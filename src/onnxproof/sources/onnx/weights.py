"""The weights of an original that is an ONNX model."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.wire import StoredTensor
from onnxproof.graphs.dequantising import float_form
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.weights import Constant, GraphWeight
from onnxproof.sources.weights import Weight


def weights_of(graphs: Sequence[GraphFile]) -> list[Weight]:
    mapped = cache(lambda path: np.memmap(path, mode="r"))  # each map holds a file descriptor

    def values(weight: GraphWeight) -> Array:
        if weight.scaling or not isinstance(weight.codes, Constant):
            return weight.read().values
        if isinstance(stored := weight.codes.source, StoredTensor):
            return np.ndarray(stored.shape, stored.dtype, mapped(stored.path), stored.offset)
        return stored

    return [
        Weight(each.names[0], values(each), aliases=each.names[1:])
        for graph in graphs
        for each in float_form(graph).weights.values()
    ]
