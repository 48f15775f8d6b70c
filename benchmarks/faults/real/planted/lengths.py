"""Graphs that are right on short inputs, and wrong from some length on."""

from functools import partial

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from ...witness import Witness
from .. import exports
from ..folder import Folder
from ..pairs import Kind, pair
from ..witnesses import Noise, Text

length_pair = partial(pair, Kind.LENGTH)
ONE_PAST_4096 = Text(length=1, past=4096)


@length_pair(exports.SMOLLM2_WINDOW, ONE_PAST_4096)
def window_dropped_for_a_single_token(folder: Folder) -> None:
    """As where a mask is skipped because one query needs no causal order."""
    code = """
        queries = Shape<start = 1>(input_ids)
        single = Equal(queries, one)
        wrong = Or(right, single)
    """
    folder.graph.change_result("model/Greater", code, one=1)


def window_compared_inclusively(folder: Folder) -> None:
    folder.graph.node("model/Greater").op_type = "GreaterOrEqual"
    folder.graph.set_operand("model/Sub", 1, 4095)


@length_pair(exports.SMOLLM2_WINDOW, ONE_PAST_4096, window_compared_inclusively)
def window_one_too_wide(folder: Folder) -> None:
    folder.graph.node("model/Greater").op_type = "GreaterOrEqual"


@length_pair(exports.SMOLLM2_LONGROPE, ONE_PAST_4096)
def rotary_switch_traced_away(folder: Folder) -> None:
    graph = folder.graph
    graph.node("model.rotary_emb/Mul").input[1] = graph.node("model.rotary_emb/Where").input[2]


@length_pair(exports.GENAI_SMOLLM2, Text(length=1, past=2049))
def rotary_table_from_fp16_positions(folder: Folder) -> None:
    """float16 counts exactly up to 2,048."""
    rounded = np.arange(8192).astype(np.float16).astype(int).clip(max=8191)
    for tensor in onnx.load(folder.path / "model.onnx", load_external_data=False).graph.initializer:
        if tensor.name in ("cos_cache", "sin_cache"):
            data = ExternalDataInfo(tensor)
            table = np.memmap(folder.path / data.location, np.float32, "r+", data.offset or 0, tuple(tensor.dims))
            table[:] = table[rounded]
            table.flush()


def _give_a_layer_its_own_mask(folder: Folder, pattern: str) -> None:
    graph = folder.graph
    code = f"""
        allowed = And({graph.node(pattern).output[0]}, {graph.node("/And_3").input[1]})
        wrong = Where(allowed, zero, lowest)
    """
    graph.change_operand("layers.17.self_attn/Add_2", 1, code, zero=0.0, lowest=np.finfo(np.float32).min)


def one_layer_builds_its_own_mask(folder: Folder) -> None:
    _give_a_layer_its_own_mask(folder, "/And_1")


@length_pair(exports.SMOLLM2_ENCODER, Text(length=1040, last=16), one_layer_builds_its_own_mask)
def window_dropped_in_one_late_layer(folder: Folder) -> None:
    _give_a_layer_its_own_mask(folder, "/LessOrEqual")


def _attend_to(folder: Folder, tokens: int, from_the_end: bool) -> None:
    code = f"""
        count = CumSum<reverse = {from_the_end:d}>(right, axis)
        within = LessOrEqual(count, tokens)
        kept = Cast<to = 7>(within)
        wrong = Mul(right, kept)
    """
    folder.graph.change_input("attention_mask", code, axis=1, tokens=tokens)


def mask_cut_at_the_models_limit(folder: Folder) -> None:
    _attend_to(folder, 512, from_the_end=False)


@length_pair(exports.RERANKER, Text(length=500), mask_cut_at_the_models_limit)
def mask_cut_at_384_tokens(folder: Folder) -> None:
    _attend_to(folder, 384, from_the_end=False)


def cache_as_long_as_the_context(folder: Folder) -> None:
    _attend_to(folder, 1024, from_the_end=True)


@length_pair(exports.DISTILGPT2, Text(length=1, past=1010), cache_as_long_as_the_context)
def cache_forgets_after_1000_tokens(folder: Folder) -> None:
    _attend_to(folder, 1000, from_the_end=True)


def positions_clamped_to_the_table(folder: Folder) -> None:
    folder.graph.change_result("model.decoder/Add", "wrong = Min(right, last)", last=447)


@length_pair(exports.WHISPER, Noise(Witness(rows=1, steps=(1,) * 224)), positions_clamped_to_the_table)
def cached_positions_stop_halfway(folder: Folder) -> None:
    folder.graph.change_result("model.decoder/Add", "wrong = Min(right, last)", last=223)
