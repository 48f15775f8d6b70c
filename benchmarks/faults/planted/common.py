"""Mistakes that are planted in more than one model."""

import numpy as np
import onnx

from ..graph import Graph

THROUGH_FP16 = """
    half = Cast<to = 10>(right)
    wrong = Cast<to = 1>(half)
"""
ALL_ONES = """
    size = Shape(input_ids)
    wrong = ConstantOfShape<value = int64[1] {1}>(size)
"""


def use_tanh_for_erf(graph: Graph, module: str) -> None:
    """GELU's usual approximation. Erf's operand is x over the root of 2, which the two factors allow for."""
    code = """
        square = Mul(operand, operand)
        cubic = Mul(square, cubic_factor)
        slope = Add(cubic, linear_factor)
        inner = Mul(operand, slope)
        wrong = Tanh(inner)
    """
    linear = 2 / np.sqrt(np.pi)
    graph.change_result(f"{module}/Erf", code, linear_factor=linear, cubic_factor=2 * 0.044715 * linear)


def use_default_epsilon(graph: Graph) -> None:
    for node in graph.proto.node:
        if node.op_type == "LayerNormalization":
            graph.set_attribute(node.name, "epsilon", 1e-5)


def round_weights_to_fp16(graph: Graph) -> None:
    for tensor in graph.proto.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
            graph.change_weight(tensor.name, lambda values: values.astype(np.float16))


def repeat_previous_row(graph: Graph, table: str, row: int) -> None:
    graph.change_weight(table, lambda values: np.concatenate([values[:row], values[row - 1 : row], values[row + 1 :]]))
