"""Wrong weights in float32 graphs, most of them in rows that few inputs reach."""

from functools import partial
from typing import Any

import numpy as np

from ...witness import Witness
from .. import exports
from ..folder import Folder
from ..pairs import Kind, pair
from ..witnesses import Noise, Text

weights_pair = partial(pair, Kind.WEIGHTS)
LAST_TOKEN = 30_521
EMBEDDINGS = "0.model.embeddings"
WORDS = "embeddings.word_embeddings.weight"


def _with_stale_row(table: Any, row: int) -> Any:
    """A tenth off, as before the last steps of a fine-tune."""
    table = table.copy()
    table[row] += 0.1 * table[row].std() * np.random.default_rng(0).standard_normal(table.shape[1])
    return table


def weights_lose_their_names(folder: Folder) -> None:
    renamed = {tensor.name: f"const_{number}" for number, tensor in enumerate(folder.graph.proto.initializer)}
    folder.graph.rename(renamed)
    for tensor in folder.graph.proto.initializer:
        tensor.name = renamed[tensor.name]


@weights_pair(exports.MINILM, Text(length=8, token=27_431), weights_lose_their_names)
def stale_row_in_a_nameless_table(folder: Folder) -> None:
    folder.graph.change_weight(f"0.model.{WORDS}", lambda table: _with_stale_row(table, 27_431))
    weights_lose_their_names(folder)


@weights_pair(exports.OPTIMUM_RERANKER, Text(length=8, token=18_203))
def two_embedding_rows_exchanged(folder: Folder) -> None:
    folder.graph.change_weight(f"bert.{WORDS}", lambda table: with_rows_exchanged(table, 18_203, 18_204))


def with_rows_exchanged(table: Any, first: int, second: int) -> Any:
    table[[first, second]] = table[[second, first]]
    return table


@weights_pair(exports.XENOVA, Text(length=8, token=24_001))
def page_of_zeros_in_the_embeddings(folder: Folder) -> None:
    """4 KB that a download never wrote."""

    def damage(table: Any) -> Any:
        table.reshape(-1)[24_000 * 384 :][:1024] = 0
        return table

    folder.graph.change_weight(WORDS, damage)


def _repeat_last_position(folder: Folder, kept: int, total: int) -> None:
    rows = np.arange(total).clip(max=kept - 1)
    folder.graph.change_weight("0.model.bert.embeddings.position_embeddings.weight", lambda table: table[rows])


def position_table_has_two_spare_rows(folder: Folder) -> None:
    _repeat_last_position(folder, 512, 514)


@weights_pair(exports.RERANKER, Text(length=512), position_table_has_two_spare_rows)
def last_two_positions_lost(folder: Folder) -> None:
    """RoBERTa's offset of two, taken off a BERT's table."""
    _repeat_last_position(folder, 510, 512)


def _pad_vocabulary(folder: Folder, kept: int) -> None:
    folder.graph.change_weight(f"distilbert.{WORDS}", lambda table: np.pad(table[:kept], [(0, 30_528 - kept), (0, 0)]))


def vocabulary_padded_to_a_multiple_of_64(folder: Folder) -> None:
    _pad_vocabulary(folder, LAST_TOKEN + 1)


@weights_pair(exports.SST2, Text(length=4, token=30_470), vocabulary_padded_to_a_multiple_of_64)
def vocabulary_rounded_down_before_padding(folder: Folder) -> None:
    _pad_vocabulary(folder, 30_464)


def _fold_segment(folder: Folder, rows: int) -> None:
    """A graph that takes no segment ids always adds the same row."""
    graph = folder.graph
    table = graph.weight(f"0.model.{WORDS}")
    table[:rows] += graph.weight(f"{EMBEDDINGS}.token_type_embeddings.weight")[0]
    graph.set_operand(f"{EMBEDDINGS}.word_embeddings/Gather", 0, table)
    graph.node(f"{EMBEDDINGS}/Add_1").input[0] = graph.node(f"{EMBEDDINGS}/Add").input[0]


def segment_folded_into_the_words(folder: Folder) -> None:
    _fold_segment(folder, LAST_TOKEN + 1)


@weights_pair(exports.MINILM, Text(length=8, token=30_500), segment_folded_into_the_words)
def folding_skips_the_last_partial_block(folder: Folder) -> None:
    _fold_segment(folder, LAST_TOKEN // 256 * 256)


def ids_clamped_to_the_vocabulary(folder: Folder) -> None:
    folder.graph.change_input("input_ids", "wrong = Min(right, last)", last=LAST_TOKEN)


@weights_pair(exports.RERANKER, Text(length=8, token=LAST_TOKEN), ids_clamped_to_the_vocabulary)
def last_row_is_right_but_never_read(folder: Folder) -> None:
    folder.graph.change_input("input_ids", "wrong = Min(right, last)", last=LAST_TOKEN - 1)


def tied_table_stored_twice(folder: Folder) -> None:
    folder.graph.set_operand("/transformer/wte/Gather", 0, folder.graph.weight("transformer.wte.weight"))


@weights_pair(exports.OPTIMUM_DISTILGPT2, Text(length=4, token=41_977), tied_table_stored_twice)
def stale_row_in_one_copy_of_a_tied_table(folder: Folder) -> None:
    """The head's copy is right, and keeps the checkpoint's name."""
    table = _with_stale_row(folder.graph.weight("transformer.wte.weight"), 41_977)
    folder.graph.set_operand("/transformer/wte/Gather", 0, table)


@weights_pair(exports.OPTIMUM_RESNET, Noise(Witness(rows=1)))
def batch_norm_shift_lost_in_one_folded_channel(folder: Folder) -> None:
    bias = folder.graph.node("/layer3/layer3.0/conv1/Conv").input[2]
    folder.graph.change_weight(bias, lambda values: np.where(values == values.max(), 0, values))
