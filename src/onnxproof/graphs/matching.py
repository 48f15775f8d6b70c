"""Says which tensor each of a graph's inputs and outputs is: by the user's `--map`, by its name, or by an alias."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import TASKS
from onnxproof.core.text import some_of
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.program import FILLED_IN, Port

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
_KIND = "|".join(names.STATE_KINDS)
# As transformers.js, onnxruntime-genai, its builder, mobius and transformers.exporters spell them.
_STATE = re.compile(
    rf"(?:(?:in|out)put\.)?(?:past|present|cache)(?:_(?P<before>{_KIND})|_key_values|_states)?(?:\.layers)?"
    rf"\.(?P<layer>\d+)(?(before)|\.(?P<after>{_KIND})(?:_states?)?)(?:\.(?P<index>\d+))?"
)
_FIXED_CACHE = re.compile(r"(?:updated_)?(?P<entry>key|value)_cache\.(?P<layer>\d+)")  # as mobius spells it
_CACHE_WORDS = {"past", "present", "cache", "layers", "self", "cross", "attention", "encoder", "decoder"}
GivenNames = Mapping[str, str] | Sequence[str]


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
    """Our name for a cache entry such as `output.cache.layers.0.keys`, `past_key_0` or `past.0.conv`."""
    if state := _STATE.fullmatch(name):
        return names.state_name(prefix, state["before"] or state["after"], state["layer"], state["index"] or 0)
    if fixed := _FIXED_CACHE.fullmatch(name):
        return f"{prefix}.{fixed['layer']}.{fixed['entry']}"
    words = re.split(r"[._]", re.sub(r"^(input|output)\.|_key_values|:0$", "", name))
    layers = [word for word in words if word.isdecimal()]
    rest = [word.removesuffix("s") for word in words if word not in _CACHE_WORDS and word not in layers]
    if words[0] not in ("past", "present", "cache") or len(layers) != 1 or rest not in (["key"], ["value"]):
        return None
    side = ["encoder"] if {"cross", "encoder"} & {*words} else ["decoder"] if {"self", "decoder"} & {*words} else []
    return ".".join([prefix, *layers, *side, *rest])


def is_state(name: str, prefix: str) -> bool:
    """Whether a bound input or output is carried between steps."""
    return name.startswith(tuple(f"{each}." for each in names.CACHE_PREFIXES[prefix]))


def state_update(name: str) -> Literal["append", "replace", "keep"]:
    """How the steps change the state input of that name."""
    if is_state(name, names.PAST) and ".encoder." in name:
        return "keep"
    return "append" if (cache_name(name, names.PAST) or "").startswith(names.PAST) else "replace"


@dataclass(frozen=True)
class Wanted:
    """The names that one side of a graph can have. `synonyms` hold only for this graph's part in its set."""

    names: Sequence[str]
    cache_prefix: str
    synonyms: Mapping[str, str] = field(default_factory=dict)

    def exactly(self, name: str) -> str | None:
        # A cache may hold more than keys and values, under names that we cannot know.
        is_cache = is_state(name, self.cache_prefix) and cache_name(name, self.cache_prefix) in (name, None)
        return name if is_cache or name in self.names else None

    def by_alias(self, name: str) -> str | None:
        usual = self.synonyms.get(usual_name(name), name)
        return same_tensor(usual, self.names) or cache_name(name, self.cache_prefix)


@dataclass
class Matching:
    """What the ports of one side mean, and why, by the graph's own names. An exact name needs no reason."""

    ports: Sequence[Port]
    meanings: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def bound(self) -> dict[str, Port]:
        return {self.meanings[port.name]: port for port in self.ports if port.name in self.meanings}

    @property
    def unbound(self) -> list[Port]:
        return [port for port in self.ports if port.name not in self.meanings]

    @property
    def unknown(self) -> list[Port]:
        return [port for port in self.unbound if not is_known(port.name)]

    def missing(self, wanted: Sequence[str]) -> list[str]:
        return [name for name in wanted if name not in self.meanings.values()]

    def add(self, port: Port, meaning: str | None, reason: str) -> None:
        if meaning and meaning not in self.meanings.values():
            self.meanings[port.name] = meaning
            if meaning != port.name:
                self.reasons[port.name] = reason


def match_ports(graph: GraphFile, ports: Sequence[Port], wanted: Wanted, name_map: Mapping[str, str]) -> Matching:
    matching = Matching(ports)
    for port in (port for port in ports if port.name in name_map):
        target = name_map[port.name]
        meaning = wanted.exactly(target) or wanted.by_alias(target)
        if rival := matching.bound.get(meaning or ""):
            raise OnnxproofError(f"--map binds both {rival.name} and {port.name} to {target}. Give one of them.")
        matching.add(port, meaning, "as --map says")
    for port in matching.unbound:
        if port.name not in wanted.synonyms:
            matching.add(port, wanted.exactly(port.name), "by its name")
    if not graph.is_ours:
        for port in matching.unbound:
            matching.add(port, wanted.by_alias(port.name), "as a known alias")
    return matching


def read_name_map(given: GivenNames, graphs: Sequence[GraphFile]) -> dict[str, str]:
    """The user's names as a mapping, checked as far as that can be done before the original is loaded."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [_split(text) for text in ([given] if isinstance(given, str) else given)]
    tensors = list(dict.fromkeys(port.name for graph in graphs for port in (*graph.inputs, *graph.outputs)))
    mapping: dict[str, str] = {}
    for theirs, ours in pairs:
        if not (isinstance(theirs, str) and isinstance(ours, str)):
            raise OnnxproofError(f"The name map pairs {theirs!r} with {ours!r}. Give names, as strings.")
        if theirs not in tensors:
            advice = f"The graph's name comes first: {ours}={theirs}." if ours in tensors else _nearest(theirs, tensors)
            raise OnnxproofError(f"--map {theirs}={ours}: the graph has no input or output {theirs}. {advice}")
        if mapping.setdefault(theirs, ours) != ours:
            raise OnnxproofError(f"--map binds {theirs} to both {mapping[theirs]} and {ours}. Give one of them.")
    return mapping


def check_targets(mapping: Mapping[str, str], graphs: Sequence[GraphFile], signature: Signature) -> None:
    inputs, outputs = [spec.name for spec in signature.inputs], [output.name for output in signature.outputs]
    if names.DECODER_TOKENS in inputs:
        inputs += [names.ENCODER_STATES, names.ENCODER_MASK]
        outputs += ["last_hidden_state"]
    if media := signature.media:
        inputs += [names.EMBEDDINGS, *(spec.name for spec in media.inputs)]
        outputs += [names.EMBEDDINGS]
    graph_inputs = {port.name for graph in graphs for port in graph.inputs}
    for theirs, ours in mapping.items():
        is_input = theirs in graph_inputs
        side, known, cache = ("input", inputs, names.PAST) if is_input else ("output", outputs, names.PRESENT)
        if not (ours in known or (is_input and ours in FILLED_IN) or cache_name(ours, cache) == ours):
            raise OnnxproofError(f"--map {theirs}={ours}: the original has no {side} {ours}. {_nearest(ours, known)}")


def _split(text: str) -> tuple[str, str]:
    theirs, _, ours = (part.strip() for part in str(text).rpartition("="))
    if not theirs or not ours:
        raise OnnxproofError(f"--map {text} lacks a name. Write ONNX_NAME=NAME, such as input_1=input_ids.")
    return theirs, ours


def _nearest(name: str, known: Collection[str]) -> str:
    nearest = get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"It has {some_of(known, 8)}."
