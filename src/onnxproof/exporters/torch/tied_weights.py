"""Makes all names of one tensor a single placeholder, so that it is stored once."""

import onnx
import torch

from onnxproof.exporters.torch.weightless import is_placeholder, prune, rename_reads, source_of
from onnxproof.exporters.torch.weights import bound_weight


def merge_tied(graph: onnx.GraphProto, root: torch.nn.Module) -> None:
    first: dict[object, str] = {}
    same = {}
    for tensor in filter(is_placeholder, graph.initializer):
        weight = bound_weight(root, *source_of(tensor), tuple(tensor.dims))
        same[tensor.name] = first.setdefault(
            (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype), tensor.name
        )
    rename_reads(graph, same)
    prune(graph)
