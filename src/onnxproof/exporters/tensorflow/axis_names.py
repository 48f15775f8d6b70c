"""Replaces tf2onnx's numbered axis names with the signature's, the same on inputs and outputs."""

from collections.abc import Mapping, Sequence

import onnx

from onnxproof.core.graph_walk import all_graphs
from onnxproof.core.signature import Signature


def name_axes(graph: onnx.GraphProto, signature: Signature, output_axes: Mapping[str, Sequence[int | str]]) -> None:
    for each in all_graphs(graph):
        for value in (*each.input, *each.output, *each.value_info):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.ClearField("dim_param")
    for value in graph.input:
        for dimension, axis in zip(value.type.tensor_type.shape.dim, signature.input(value.name).shape, strict=True):
            if axis in signature.dynamic_axes:
                dimension.dim_param = str(axis)
    for value in graph.output:
        _name_output_axes(value, output_axes[value.name])


def _name_output_axes(value: onnx.ValueInfoProto, axes: Sequence[int | str]) -> None:
    """A size that stayed the same in a few runs may yet change, so only those that TensorFlow fixes are fixed."""
    shape = value.type.tensor_type.shape
    if len(shape.dim) != len(axes):
        del shape.dim[:]
        shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in axes)
    shape.SetInParent()
    for index, (dimension, axis) in enumerate(zip(shape.dim, axes, strict=True)):
        if not dimension.HasField("dim_value"):
            dimension.dim_param = axis if isinstance(axis, str) else f"{value.name}_axis_{index}"
