"""Binds a graph's placeholders to the original's weights, by the names that the loaded model gives them."""

from typing import Any

import onnx
import torch

from onnxproof.core.case import Array
from onnxproof.exporter.weightless import is_placeholder, prune, rename_reads, source_of


def find_weight(root: torch.nn.Module, name: str) -> torch.Tensor | None:
    """A parameter, a buffer or a plain tensor attribute."""
    found: Any = root
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, torch.Tensor) and not found.is_complex() else None


def merge_tied(graph: onnx.GraphProto, root: torch.nn.Module) -> None:
    """Make all names of one tensor a single placeholder."""
    first: dict[object, str] = {}
    same = {}
    for tensor in filter(is_placeholder, graph.initializer):
        weight = _weight(root, tensor)
        same[tensor.name] = first.setdefault(
            (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype), tensor.name
        )
    rename_reads(graph, same)
    prune(graph)


def weight_bytes(root: torch.nn.Module, tensor: onnx.TensorProto) -> Array:
    return _weight(root, tensor).contiguous().reshape(-1).view(torch.uint8).numpy()


def _weight(root: torch.nn.Module, tensor: onnx.TensorProto) -> torch.Tensor:
    name, transposed = source_of(tensor)
    weight = find_weight(root, name)
    if weight is None or list(weight.shape[::-1] if transposed else weight.shape) != list(tensor.dims):
        raise LookupError(f"the graph wants a weight {name} of the shape {list(tensor.dims)}, which the model lacks")
    return weight.detach().t() if transposed else weight.detach()
