"""Faults in decoder-only models and their caches."""

import numpy as np
from numpy.typing import NDArray

from ..graph import Graph
from ..subjects import Kind, Threshold, fault
from ..witness import Witness
from . import common

USUAL = Witness()
STEPPED = Witness(steps=(1, 1, 1))
LEFT_PADDED = Witness(padding="left")
FIRST, SECOND = "model.layers.0", "model.layers.1"


@fault("mistral", Kind.THRESHOLD, threshold=Threshold("sequence_length", 48))
def sliding_window_dropped(graph: Graph) -> None:
    graph.change_result("model/Greater", "wrong = Or(right, always)", always=True)


@fault("mistral", Kind.THRESHOLD, threshold=Threshold("sequence_length", 47))
def sliding_window_one_too_short(graph: Graph) -> None:
    graph.set_operand("model/Sub", 1, 47)


@fault("mistral", Kind.THRESHOLD, module="model.rotary_emb", threshold=Threshold("sequence_length", 150))
def rotary_table_ends_early(graph: Graph) -> None:
    graph.change_operand("model.rotary_emb/Mul", 0, "wrong = Min(right, last)", last=149.0)


@fault("gpt2", Kind.MASK, witness=LEFT_PADDED, hidden_on=STEPPED)
def positions_count_the_padding(graph: Graph) -> None:
    code = """
        everything = Shape(attention_mask)
        end = Gather(everything, one)
        size = Shape(right)
        new = Gather(size, one)
        start = Sub(end, new)
        counted = Range(start, end, one)
        wrong = Expand(counted, size)
    """
    graph.change_input("position_ids", code, one=1)


@fault("mistral", Kind.MASK, module=f"{FIRST}.self_attn", symptom="not_finite", witness=LEFT_PADDED, hidden_on=USUAL)
def fully_masked_rows_become_nan(graph: Graph) -> None:
    code = """
        masked = Less(right, zero)
        wrong = Where(masked, minus_infinity, zero)
    """
    graph.change_operand(f"{FIRST}.self_attn/Add_2", 1, code, zero=0.0, minus_infinity=-np.inf)


@fault("gpt2", Kind.CACHE, witness=STEPPED, hidden_on=USUAL)
def positions_restart_at_each_step(graph: Graph) -> None:
    code = """
        first = ReduceMin(right, last_axis)
        wrong = Sub(right, first)
    """
    graph.change_input("position_ids", code, last_axis=[-1])


@fault("gpt2", Kind.CACHE, witness=STEPPED, hidden_on=USUAL)
def cached_keys_and_values_exchanged(graph: Graph) -> None:
    graph.exchange("past_key_values.1.key", "past_key_values.1.value")


@fault("mistral", Kind.CACHE, witness=Witness(steps=(1, 4)), hidden_on=STEPPED)
def not_causal_once_there_is_a_cache(graph: Graph) -> None:
    code = """
        total = Shape<start = 1>(attention_mask)
        new = Shape<start = 1>(input_ids)
        has_cache = Greater(total, new)
        wrong = Or(right, has_cache)
    """
    graph.change_result("model/LessOrEqual", code)


@fault("mistral", Kind.CACHE, witness=STEPPED, hidden_on=USUAL)
def cache_kept_in_fp16(graph: Graph) -> None:
    graph.change_output("present.0.key", common.THROUGH_FP16)


@fault("gpt2", Kind.CACHE, witness=Witness(length=100, steps=(1, 1)), hidden_on=Witness(length=100, steps=(1,)))
def cache_holds_only_a_hundred_values(graph: Graph) -> None:
    code = """
        size = Shape(right)
        length = Gather(size, time)
        index = Range(zero, length, one)
        fits = Less(index, capacity)
        column = Unsqueeze(fits, last_axis)
        wrong = Where(column, right, nothing)
    """
    graph.change_output("present.0.value", code, zero=0, one=1, time=2, capacity=100, last_axis=[-1], nothing=0.0)


@fault("mistral", Kind.MISSING, module="model.norm")
def final_norm_missing(graph: Graph) -> None:
    graph.change_result("model.norm/Mul", "wrong = Identity(operand)")


@fault("mistral", Kind.WEIGHTS, module=f"{SECOND}.self_attn.q_proj")
def adapter_not_merged(graph: Graph) -> None:
    def without_adapter(weight: NDArray[np.float32]) -> NDArray[np.float64]:
        random = np.random.default_rng(0)
        return weight - random.normal(0, 0.02, (len(weight), 4)) @ random.normal(0, 0.02, (4, weight.shape[1]))

    graph.change_weight(f"{SECOND}.self_attn.q_proj.weight_transposed", without_adapter)


@fault("mistral", Kind.SUBTLE, module=f"{FIRST}.input_layernorm")
def wrong_epsilon_in_one_rms_norm(graph: Graph) -> None:
    graph.set_operand(f"{FIRST}.input_layernorm/Add", 1, 1e-5)


@fault("mistral", Kind.SUBTLE, module="model.rotary_emb")
def rotary_frequencies_rounded_to_fp16(graph: Graph) -> None:
    graph.change_weight("model.rotary_emb.inv_freq", lambda frequencies: frequencies.astype(np.float16))


@fault("mistral", Kind.PRECISION, module=f"{SECOND}.mlp.down_proj")
def one_matrix_rounded_to_int8(graph: Graph) -> None:
    def rounded(weight: NDArray[np.float32]) -> NDArray[np.float32]:
        step = np.abs(weight).max() / 127
        return np.round(weight / step) * step

    graph.change_weight(f"{SECOND}.mlp.down_proj.weight_transposed", rounded)
