"""A program: which graph runs when, what feeds it, and which tensors are carried from step to step.

A runtime's process imports this, so it needs neither onnx nor pydantic.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from onnxproof.core import graph_names as names
from onnxproof.core.case import Array, Case
from onnxproof.core.signature import Media

# The inputs that a client fills in where the caller gave none, each with its neutral value in words for the report.
NEUTRAL = {
    "attention_mask": "ones",
    "decoder_attention_mask": "ones",
    "pixel_mask": "ones",
    "token_type_ids": "zeros",
    "position_ids": "the tokens' own positions",
    names.LOGITS_TO_KEEP: "1 or the number of tokens",
}
# Where the new tokens go in a cache of fixed length, and how much of it is then filled, as mobius names them.
WRITE_START, FILLED_LENGTH = "write_indices", "nonpad_kv_seqlen"
FILLED_IN = (*NEUTRAL, "cache_position", names.USE_CACHE_BRANCH, WRITE_START, FILLED_LENGTH)
# Beside logits that are for one token of each row and not for all: the column of the step that each row's belong to.
LOGIT_COLUMNS = "columns of the logits"
Logits = Literal["all", "asked", "asked_real", "last"]
_DESCRIBED = {"pixel_mask": "pixel_values", "decoder_attention_mask": names.DECODER_TOKENS}


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, a name, or None where the graph does not say."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class BoundGraph:
    """A graph's ports, under the names that the original and the programs use.

    The inputs in `channels_last` have the original's order of axes here, and must be transposed when they are fed.
    """

    path: Path
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    is_ours: bool = False
    channels_last: tuple[str, ...] = ()


@dataclass(frozen=True)
class Moment:
    """What one call of a graph can be fed from: the case, the results of earlier stages, and the tokens in turn.

    A client that `generates` wants only the last token's logits.
    """

    inputs: Mapping[str, Array]
    results: Mapping[str, Array] = field(default_factory=dict)
    tokens: slice = field(default_factory=lambda: slice(0, 0))
    generates: bool = False


class Feed(Protocol):
    """Where one input of a graph comes from."""

    def value(self, moment: Moment) -> Array | None:
        """None leaves the input to be filled in with a neutral value."""
        ...


@dataclass(frozen=True)
class CaseInput:
    """An input of the case: all of it, its columns for the new tokens, or those for all tokens so far."""

    name: str
    part: Literal["whole", "new", "so_far"] = "whole"
    otherwise: Feed | None = None

    def value(self, moment: Moment) -> Array | None:
        if self.name not in moment.inputs:
            return self.otherwise.value(moment) if self.otherwise else None
        array = moment.inputs[self.name]
        if self.part == "whole":
            return array
        return array[..., moment.tokens] if self.part == "new" else array[..., : moment.tokens.stop]


@dataclass(frozen=True)
class OutputOf:
    """A result of an earlier stage."""

    name: str

    def value(self, moment: Moment) -> Array:
        return moment.results[self.name]


@dataclass(frozen=True)
class FullMask:
    """A mask that keeps every row and position of another feed."""

    of: Feed

    def value(self, moment: Moment) -> Array:
        return np.ones(np.shape(self.of.value(moment))[:2], np.int64)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Positions:
    """The positions of the new tokens: once, or for each row of the case's input `rows_of`."""

    rows_of: str | None = None

    def value(self, moment: Moment) -> Array:
        positions = np.arange(moment.tokens.start, moment.tokens.stop)
        return positions if self.rows_of is None else np.tile(positions, (len(moment.inputs[self.rows_of]), 1))


@dataclass(frozen=True)
class CacheLength:
    """The length of the cache before or `after` the new tokens, for each row of the case's input `rows_of`."""

    rows_of: str
    after: bool

    def value(self, moment: Moment) -> Array:
        return np.full(len(moment.inputs[self.rows_of]), moment.tokens.stop if self.after else moment.tokens.start)


@dataclass(frozen=True)
class PositionsAfterPadding:
    """Positions as RoBERTa counts them: the id `padding` has that position too, and other tokens follow it."""

    tokens: str
    padding: int

    def value(self, moment: Moment) -> Array:
        counted = moment.inputs[self.tokens] != self.padding
        return np.asarray(np.cumsum(counted, axis=-1) * counted + self.padding)


@dataclass(frozen=True)
class AfterPrompt:
    """Whether earlier tokens are in the state, which picks the branch of a merged decoder."""

    def value(self, moment: Moment) -> Array:
        return np.array([moment.tokens.start > 0])


@dataclass(frozen=True)
class LogitsToKeep:
    """For how many of the new tokens a graph is to give logits. If `zero_is_all`, every other length says so by 0."""

    zero_is_all: bool = False

    def value(self, moment: Moment) -> Array:
        count = moment.tokens.stop - moment.tokens.start
        return np.array(1 if moment.generates else 0 if self.zero_is_all and count % 2 else count)


@dataclass(frozen=True)
class State:
    """A tensor that one call gives as `output` and the next takes as `input`. It starts as zeros.

    Each call `append`s to a KV cache, and may `replace` any other state. A cross-attention cache is `keep`: the first
    call computes it, and later ones give only placeholders. A KV cache that is to `roll` holds only a window.
    """

    input: str
    output: str
    update: Literal["append", "roll", "replace", "keep"]
    first_row_shape: tuple[int, ...]

    @property
    def capacity(self) -> int | None:
        is_fixed = self.update == "append" and len(self.first_row_shape) > 1 and all(self.first_row_shape)
        return self.first_row_shape[-2] if is_fixed else None

    def lengthened(self, cache: Array, case: Case) -> Array:
        """A KV cache with the case's made-up rows added, along the axis that starts empty. Any other state as it is."""
        if self.update not in ("append", "roll") or not cache.size:
            return cache
        rows, factors = case.made_up_rows(of_values=self.input.endswith(".value"))
        if self.capacity or self.update == "roll":
            held, result = cache[..., : case.steps[0], :], np.zeros_like(cache)
            kept = np.concatenate([held, held[..., rows, :] * factors[:, None]], -2)[..., -cache.shape[-2] :, :]
            result[..., : kept.shape[-2], :] = kept
            return result
        axis = 1 + self.first_row_shape.index(0)
        added = np.take(cache, rows, axis) * np.expand_dims(factors, tuple(range(1, cache.ndim - axis)))
        return np.concatenate([cache, added.astype(cache.dtype, copy=False)], axis)


@dataclass(frozen=True)
class Stage:
    """One graph, and when it runs.

    `once` runs before all else. `prompt` takes the first tokens, and `step` the later ones, on the state. `every` takes
    the whole input each time. `embed` runs before each of those, on the same tokens. An encoder of `media` runs only on
    cases that have some. `outputs` maps the graph's outputs to the program's.

    Its `logits` are for all tokens, for as many as it is `asked` for, or for the last column. `asked_real` counts back
    from each row's last real token.
    """

    graph: BoundGraph
    when: Literal["once", "embed", "prompt", "step", "every"]
    feeds: Mapping[str, Feed]
    outputs: Mapping[str, str]
    one_token_a_call: bool = False
    one_token_in_batches: bool = False
    logits: Logits = "all"
    media: Media | None = None

    @property
    def prepares(self) -> bool:
        """Whether its results only feed later stages."""
        return self.when in ("once", "embed")

    def takes_one_token(self, inputs: Mapping[str, Array]) -> bool:
        """Whether the tokens of a case must come singly. A padded row is part of a batch, even where it is alone."""
        if self.one_token_a_call or not self.one_token_in_batches:
            return self.one_token_a_call
        return len(main_input(inputs)) > 1 or not np.all(inputs.get("attention_mask", True))


@dataclass(frozen=True)
class Program:
    """One way through a bundle's graphs. A folder with split and merged decoders has two.

    A generative program takes the case's input `tokens` in steps, and its `per_token` outputs have a column for each.
    """

    name: str
    stages: tuple[Stage, ...]
    states: tuple[State, ...] = ()
    tokens: str | None = None
    per_token: tuple[str, ...] = ()
    takes_left_padding: bool = True
    resumes_after_padding: bool = True  # whether a row can go on after padding on its right

    def takes(self, case: Case) -> bool:
        return self.takes_left_padding or not is_padded_on_the_left(case)

    @property
    def capacity(self) -> int | None:
        """The length of the KV cache, if that is fixed."""
        return min((each.capacity for each in self.states if each.capacity), default=None)

    @property
    def refuses_padding(self) -> bool:
        """On a cache that rolls, GroupQueryAttention takes no prompt that is shorter than its batch."""
        return not self.takes_left_padding and any(each.update == "roll" for each in self.states)

    @property
    def graphs(self) -> list[BoundGraph]:
        return list({stage.graph.path: stage.graph for stage in self.stages}.values())

    def stage(self, when: str) -> Stage | None:
        return next((stage for stage in self.stages if stage.when == when), None)

    @property
    def opening_stages(self) -> list[Stage]:
        """The stages that a case's first step runs."""
        return [stage for stage in self.stages if stage.when != "step"]

    @property
    def has_prompt_apart(self) -> bool:
        """Whether the prompt has another graph than the steps, or another branch."""
        prompt, step = self.stage("prompt"), self.stage("step")
        return bool(prompt and step and (prompt.graph != step.graph or names.USE_CACHE_BRANCH in step.graph.inputs))

    def port_for(self, name: str) -> Port | None:
        """Where one of the original's inputs goes first."""
        for stage in self.stages:
            for port, feed in stage.feeds.items():
                if isinstance(feed, CaseInput) and feed.name == name:
                    return stage.graph.inputs.get(port)
        return None

    def gives(self, output: str) -> bool:
        return any(output in stage.outputs.values() for stage in self.opening_stages)


def main_input(inputs: Mapping[str, Array]) -> Array:
    """The input whose rows and length the others follow."""
    return inputs.get("input_ids", next(iter(inputs.values())))


def is_padded_on_the_left(case: Case) -> bool:
    """Whether any real token comes after padding."""
    mask = case.inputs.get("attention_mask")
    return mask is not None and bool((np.diff((mask != 0).astype(np.int8)) > 0).any())


def last_real_columns(mask: Array) -> Array:
    """The last column of each row that is not padding, or the very last if all are."""
    return np.asarray(mask.shape[1] - 1 - (mask[:, ::-1] != 0).argmax(axis=1))


def filled_in(name: str, ports: Mapping[str, Port], inputs: Mapping[str, Array]) -> Array:
    """A value for the input `name` that suits the others."""
    declared = ports[name].shape
    main = (inputs[_DESCRIBED[name]] if _DESCRIBED.get(name) in inputs else main_input(inputs)).shape
    if name in (names.LOGITS_TO_KEEP, names.USE_CACHE_BRANCH):
        return np.full((1,) * len(declared or ()), main[-1] if name == names.LOGITS_TO_KEEP else False)
    if name == "cache_position":
        return np.arange(main[-1])
    shapes = ((port.shape or (), inputs[each].shape) for each, port in ports.items() if each in inputs)
    named = {axis: size for pair in shapes for axis, size in zip(*pair, strict=False) if isinstance(axis, str)}
    shape = _shape(declared, main, named) if declared else main
    if name == "position_ids":
        return np.broadcast_to(np.arange(shape[-1]), shape)
    return np.zeros(shape) if name == "token_type_ids" else np.ones(shape)


def _shape(declared: tuple[int | str | None, ...], main: tuple[int, ...], named: Mapping[str, int]) -> tuple[int, ...]:
    """The declared shape, in which what is left open follows the main input: its rows, then its last axes."""
    trailing = (*(1,) * len(declared), *main[1:])[len(main) :]
    pairs = zip(declared, (main[0], *trailing), strict=True)
    return tuple(axis if isinstance(axis, int) else named.get(axis or "", size) for axis, size in pairs)
