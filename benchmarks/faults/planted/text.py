"""Faults in text encoders."""

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ..graph import Graph
from ..subjects import Kind, Threshold, fault
from ..witness import Witness
from . import common

USUAL = Witness()
PADDED = Witness(padding="right")
WORDS = "bert.embeddings.word_embeddings"
POSITIONS = "bert.embeddings.position_embeddings"
FIRST, SECOND = "bert.encoder.layer.0", "bert.encoder.layer.1"


@fault("bert", Kind.SHAPE, module=f"{SECOND}.attention.self", symptom="error", witness=Witness(rows=3), hidden_on=USUAL)
def batch_size_baked_into_a_reshape(graph: Graph) -> None:
    code = """
        rest = Shape<start = 1>(right)
        size = Concat<axis = 0>(traced_rows, rest)
        wrong = Reshape(right, size)
    """
    graph.change_result(f"{SECOND}.attention.self/Softmax", code, traced_rows=[2])


@fault("bert", Kind.SHAPE, module=POSITIONS, symptom="error", witness=Witness(length=20), hidden_on=USUAL)
def length_baked_into_the_positions(graph: Graph) -> None:
    graph.set_operand(f"{POSITIONS}/Gather", 1, np.arange(16)[None])


@fault("bert", Kind.ONE_CASE, module=f"{FIRST}.output", witness=Witness(length=57), hidden_on=Witness(length=58))
def residual_lost_at_one_length(graph: Graph) -> None:
    code = """
        length = Shape<start = 1, end = 2>(right)
        hit = Equal(length, unlucky)
        wrong = Where(hit, operand, right)
    """
    graph.change_result(f"{FIRST}.output/Add", code, unlucky=[57])


@fault("bert", Kind.ONE_CASE, module=f"{SECOND}.intermediate.dense", witness=Witness(length=48), hidden_on=USUAL)
def last_block_lost_when_it_is_full(graph: Graph) -> None:
    """Work in blocks of 48 tokens, whose remainder is taken to be the last block."""
    code = """
        size = Shape(right)
        length = Gather(size, one)
        remainder = Mod(length, block)
        full = Equal(remainder, zero)
        last_start = Sub(length, block)
        index = Range(zero, length, one)
        in_last = GreaterOrEqual(index, last_start)
        lost = And(full, in_last)
        column = Unsqueeze(lost, last_axis)
        wrong = Where(column, nothing, right)
    """
    graph.change_result(f"{SECOND}.intermediate.dense/Add", code, zero=0, one=1, block=48, last_axis=[-1], nothing=0.0)


@fault("bert", Kind.ONE_CASE, module=f"{FIRST}.attention.output.dense", witness=Witness(rows=7), hidden_on=USUAL)
def bias_lost_in_the_seventh_row(graph: Graph) -> None:
    code = """
        size = Shape(right)
        rows = Gather(size, zero)
        index = Range(zero, rows, one)
        hit = Equal(index, unlucky)
        column = Unsqueeze(hit, axes)
        wrong = Where(column, operand, right)
    """
    graph.change_result(f"{FIRST}.attention.output.dense/Add", code, zero=0, one=1, unlucky=6, axes=[1, 2])


@fault("bert", Kind.ONE_CASE, module=WORDS, witness=Witness(token=731), hidden_on=USUAL)
def one_token_has_its_neighbours_embedding(graph: Graph) -> None:
    common.repeat_previous_row(graph, f"{WORDS}.weight", 731)


@fault("bert", Kind.ONE_CASE, module=WORDS, symptom="error", witness=Witness(token=998), hidden_on=USUAL)
def embeddings_lack_the_added_tokens(graph: Graph) -> None:
    graph.change_weight(f"{WORDS}.weight", lambda table: table[:-3])


@fault("bert", Kind.THRESHOLD, module=POSITIONS, threshold=Threshold("sequence_length", 200))
def position_table_padded_with_zeros(graph: Graph) -> None:
    graph.change_weight(f"{POSITIONS}.weight", lambda table: np.pad(table[:200], [(0, len(table) - 200), (0, 0)]))


@fault("bert", Kind.MASK, module=f"{SECOND}.attention.self", witness=PADDED, hidden_on=USUAL)
def mask_ignored_in_one_layer(graph: Graph) -> None:
    graph.set_operand(f"{SECOND}.attention.self/Add", 1, 0.0)


@fault("bert", Kind.MASK, module=f"{FIRST}.attention.self", witness=PADDED, hidden_on=USUAL)
def mask_too_weak(graph: Graph) -> None:
    graph.change_operand(f"{FIRST}.attention.self/Add", 1, "wrong = Max(right, floor)", floor=-10.0)


@fault("distilbert", Kind.MASK, witness=PADDED, hidden_on=USUAL)
def first_rows_mask_used_for_all(graph: Graph) -> None:
    code = """
        first = Gather(right, zero)
        size = Shape(right)
        wrong = Expand(first, size)
    """
    graph.change_input("attention_mask", code, zero=[0])


@fault("bert", Kind.EXCHANGE)
def mask_and_segments_exchanged(graph: Graph) -> None:
    graph.exchange("attention_mask", "token_type_ids")


@fault("bert", Kind.EXCHANGE)
def start_and_end_logits_exchanged(graph: Graph) -> None:
    graph.exchange("start_logits", "end_logits")


@fault("bert", Kind.EXCHANGE)
def segments_ignored(graph: Graph) -> None:
    graph.change_input("token_type_ids", "wrong = Sub(right, right)")


@fault("distilbert", Kind.WEIGHTS, module="classifier")
def head_freshly_initialised(graph: Graph) -> None:
    graph.change_weight("classifier.weight", lambda weight: np.random.default_rng(0).normal(0, 0.02, weight.shape))


@fault("bert", Kind.WEIGHTS, module=f"{SECOND}.output.dense")
def one_weight_changes_sign(graph: Graph) -> None:
    def flip(weight: NDArray[np.float32]) -> NDArray[np.float32]:
        weight[17, 5] *= -1
        return weight

    graph.change_weight(f"{SECOND}.output.dense.weight_transposed", flip)


@fault("bert", Kind.SUBTLE, module=f"{SECOND}.intermediate.intermediate_act_fn")
def tanh_for_erf_in_one_layer(graph: Graph) -> None:
    common.use_tanh_for_erf(graph, f"{SECOND}.intermediate.intermediate_act_fn")


@fault("distilbert", Kind.SUBTLE)
def default_epsilon_in_every_layer_norm(graph: Graph) -> None:
    common.use_default_epsilon(graph)


@fault("distilbert", Kind.SUBTLE)
def weights_rounded_to_fp16(graph: Graph) -> None:
    common.round_weights_to_fp16(graph)


@fault("bert", Kind.RANDOM, module=f"{FIRST}.output.dropout")
def dropout_left_on(graph: Graph) -> None:
    graph.change_operand(f"{FIRST}.output/Add", 0, "wrong = Dropout(right, ratio, training)", ratio=0.1, training=True)
    (dropout,) = (node for node in graph.proto.node if node.op_type == "Dropout")
    dropout.name = f"{FIRST}.output.dropout/Dropout"


@fault("bert", Kind.INTERFACE, symptom="outputs")
def output_missing(graph: Graph) -> None:
    graph.remove_output("end_logits")


@fault("distilbert", Kind.INTERFACE, witness=PADDED, hidden_on=USUAL)
def mask_input_traced_away(graph: Graph) -> None:
    graph.change_input("attention_mask", common.ALL_ONES)
    graph.remove_input("attention_mask")


@fault("distilbert", Kind.INTERFACE, symptom="error")
def weight_left_as_an_input(graph: Graph) -> None:
    graph.node("classifier/Gemm").input[2] = "bias"
    graph.proto.input.append(helper.make_tensor_value_info("bias", TensorProto.FLOAT, [3]))
