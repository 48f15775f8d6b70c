"""The names that other exporters give to the tensors that we know."""

import re
from collections.abc import Iterable
from typing import Literal

from onnxproof.core import graph_names as names
from onnxproof.core.tasks import TASKS

SENTENCE_OUTPUTS = ("token_embeddings", "sentence_embedding")

# tf2onnx adds the first and the last, transformers.exporters `input.` and `output.`, TorchScript `.1`.
_DECORATED = re.compile(r"(?:serving_default_|input\.(?=\D)|output\.(?=\D))?(?P<bare>.+?)(?:\.1)?(?::0)?", re.DOTALL)
_USUAL_NAMES = {
    "input_word_ids": "input_ids",
    "input_mask": "attention_mask",
    "segment_ids": "token_type_ids",
    "input_type_ids": "token_type_ids",
    "token_embeddings": "last_hidden_state",
    "encoder_outputs": names.ENCODER_STATES,
    "encoder_outputs.last_hidden_state": names.ENCODER_STATES,
    "logits_to_keep": "num_logits_to_keep",
}
_KNOWN = {
    *(output for task in TASKS.values() for output in task.outputs),
    *("pooler_output", "sentence_embedding", "pred_masks", "loss", names.ENCODER_RESULT),
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "bbox"),
    *("pixel_values", "input_values", "input_features", names.DECODER_TOKENS, names.ENCODER_STATES, names.ENCODER_MASK),
}
_PER_LAYER = re.compile(r"((en|de)coder_|cross_)?(hidden_states|attentions)([._]\d+)?")
_CACHE_WORDS = {"past", "present", "cache", "layers", "self", "cross", "attention", "encoder", "decoder"}


def usual_name(name: str) -> str:
    match = _DECORATED.fullmatch(name)
    bare = match["bare"] if match else name
    return _USUAL_NAMES.get(bare, bare)


def same_tensor(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` is a spelling of, if there is just one."""
    found = {each for each in candidates if usual_name(each) == usual_name(name)}
    return name if name in found else found.pop() if len(found) == 1 else None


def is_known(name: str) -> bool:
    """Whether the name says what the tensor is, so that it cannot stand for another."""
    usual = usual_name(name)
    return usual in _KNOWN or bool(_PER_LAYER.fullmatch(usual)) or cache_name(name, names.PRESENT) is not None


def cache_name(name: str, prefix: str) -> str | None:
    """Optimum's name for a cache entry such as `output.cache.layers.0.keys` or `past_key_0`."""
    words = re.split(r"[._]", re.sub(r"^(input|output)\.|_key_values|:0$", "", name))
    layers = [word for word in words if word.isdecimal()]
    rest = [word.removesuffix("s") for word in words if word not in _CACHE_WORDS and word not in layers]
    if words[0] not in ("past", "present", "cache") or len(layers) != 1 or rest not in (["key"], ["value"]):
        return None
    attention = (
        ["encoder"] if {"cross", "encoder"} & {*words} else ["decoder"] if {"self", "decoder"} & {*words} else []
    )
    return ".".join([prefix, *layers, *attention, *rest])


def is_state(name: str, prefix: str) -> bool:
    """Whether a bound input or output is carried between steps."""
    return name.startswith(f"{prefix}.")


def state_update(name: str) -> Literal["append", "replace", "keep"]:
    """How the steps change the state input of that name."""
    if is_state(name, names.PAST) and ".encoder." in name:
        return "keep"
    return "append" if cache_name(name, names.PAST) else "replace"
