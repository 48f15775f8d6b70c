"""Faults in int8 and 4-bit graphs, where rounding may hide them. Only models that survive quantisation are used."""

from functools import partial
from typing import Any

import numpy as np

from .. import exports
from ..folder import Folder
from ..pairs import Kind, pair
from ..witnesses import Text
from .weights import WORDS, with_rows_exchanged

quantised_pair = partial(pair, Kind.QUANTISED)
DENSE = "0.model.encoder.layer.3.output.dense"
MATRIX = f"{DENSE}.weight_transposed"


@quantised_pair(exports.MINILM_INT8, Text())
def int8_scales_a_quarter_too_large(folder: Folder) -> None:
    folder.graph.change_weight(f"{MATRIX}_scale", lambda scales: 1.25 * scales)


@quantised_pair(exports.MINILM_Q4, Text())
def q4_scales_a_quarter_too_large(folder: Folder) -> None:
    folder.graph.change_weight(f"{MATRIX}_scales", lambda scales: 1.25 * scales)


@quantised_pair(exports.OPTIMUM_SST2_Q4, Text())
def q4_scales_a_quarter_too_small_in_a_nameless_matrix(folder: Folder) -> None:
    name = folder.graph.node("/distilbert/transformer/layer.3/ffn/lin2/MatMul_Q4").input[2]
    folder.graph.change_weight(name, lambda scales: 0.75 * scales)


def zero_points_of_zero_left_out(folder: Folder) -> None:
    del folder.graph.node(f"{DENSE}/MatMul_quant").input[3]


@quantised_pair(exports.MINILM_INT8, Text(), zero_points_of_zero_left_out)
def int8_scales_shifted_by_one_column(folder: Folder) -> None:
    folder.graph.change_weight(f"{MATRIX}_scale", lambda scales: np.roll(scales, 1))


@quantised_pair(exports.MINILM_UINT8, Text())
def uint8_zero_points_two_too_large(folder: Folder) -> None:
    folder.graph.change_weight(f"{MATRIX}_zero_point", lambda points: points + 2)


def q4_zero_points_stored_as_floats(folder: Folder) -> None:
    packed = folder.graph.weight(f"{MATRIX}_zero_points")
    points = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    folder.graph.set_operand(f"{DENSE}/MatMul_Q4", 3, points.astype(np.float32))


@quantised_pair(exports.MINILM_Q4, Text(), q4_zero_points_stored_as_floats)
def q4_zero_points_packed_high_half_first(folder: Folder) -> None:
    folder.graph.change_weight(f"{MATRIX}_zero_points", lambda packed: packed << 4 | packed >> 4)


def q4_scales_rounded_to_fp16(folder: Folder) -> None:
    folder.graph.change_weight(f"{MATRIX}_scales", lambda scales: scales.astype(np.float16))


@quantised_pair(exports.MINILM_Q4, Text(), q4_scales_rounded_to_fp16)
def q4_blocks_overwritten_with_zeros(folder: Folder) -> None:
    def damage(packed: Any) -> Any:
        packed[100, 8:32] = 0
        return packed

    folder.graph.change_weight(f"{MATRIX}_Q4", damage)


@quantised_pair(exports.XENOVA_INT8, Text(length=8, token=22_815))
def int8_embedding_rows_exchanged(folder: Folder) -> None:
    folder.graph.change_weight(f"{WORDS}_quantized", lambda table: with_rows_exchanged(table, 22_815, 22_816))


def _at_one_length(folder: Folder, special: str) -> None:
    code = f"""
        length = Shape<start = 1>(input_ids)
        chosen = Equal(length, one_length)
        wrong = Where(chosen, {special}, right)
    """
    folder.graph.change_result(f"{DENSE}/Add", code, one_length=77)


def special_path_for_one_length(folder: Folder) -> None:
    _at_one_length(folder, "right")


@quantised_pair(exports.MINILM_INT8, Text(length=77), special_path_for_one_length)
def int8_bias_lost_at_one_length(folder: Folder) -> None:
    _at_one_length(folder, "operand")


@quantised_pair(exports.OPTIMUM_SST2_INT8, Text())
def int8_mask_ignored_in_the_last_layer(folder: Folder) -> None:
    folder.graph.set_operand("/distilbert/transformer/layer.5/attention/Add", 1, 0.0)


def _rescale_activation(folder: Folder, before: float, after: float) -> None:
    """The scales that one activation is quantised with, and restored with."""
    graph = folder.graph
    (restore,) = (node for node in graph.proto.node if graph.node(f"{DENSE}/MatMul").input[0] in node.output)
    (quantise,) = (node for node in graph.proto.node if restore.input[0] in node.output)
    scale = graph.weight(restore.input[1])
    graph.set_operand(quantise.name, 1, before * scale)
    graph.set_operand(restore.name, 1, after * scale)


def qdq_range_a_quarter_wider(folder: Folder) -> None:
    _rescale_activation(folder, 1.25, 1.25)


@quantised_pair(exports.MINILM_QDQ, Text(), qdq_range_a_quarter_wider)
def qdq_activation_restored_with_another_scale(folder: Folder) -> None:
    _rescale_activation(folder, 1, 1.25)


@quantised_pair(exports.MINILM_QDQ, Text())
def qdq_attention_scaled_for_wider_heads(folder: Folder) -> None:
    folder.graph.set_operand("0.model.encoder.layer.3.attention.self/Mul", 1, 64**-0.5)
