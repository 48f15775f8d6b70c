"""Faults in a published checkpoint, whose rounding noise is real and whose size rules out trying every input."""

from ..graph import Graph
from ..subjects import Kind, fault
from ..witness import Witness
from . import common

WORDS = "distilbert.embeddings.word_embeddings"
ACTIVATION = "distilbert.transformer.layer.1.ffn.activation"


@fault("distilbert-sst2", Kind.SUBTLE, module=ACTIVATION)
def published_tanh_for_erf_in_one_layer(graph: Graph) -> None:
    common.use_tanh_for_erf(graph, ACTIVATION)


@fault("distilbert-sst2", Kind.SUBTLE)
def published_default_epsilon_in_every_layer_norm(graph: Graph) -> None:
    common.use_default_epsilon(graph)


@fault("distilbert-sst2", Kind.SUBTLE)
def published_weights_rounded_to_fp16(graph: Graph) -> None:
    common.round_weights_to_fp16(graph)


@fault("distilbert-sst2", Kind.ONE_CASE, module=WORDS, witness=Witness(token=21_345), hidden_on=Witness())
def published_token_has_its_neighbours_embedding(graph: Graph) -> None:
    common.repeat_previous_row(graph, f"{WORDS}.weight", 21_345)
