"""Inputs: a case is one set of arrays, and samples are the text, images and audio that a processor makes it from."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]


@dataclass(frozen=True)
class Case:
    """Named arrays. For generation they hold the whole sequence, and `steps` says how many tokens each call gets.

    Both sides are so fed the same tokens, whatever they would have chosen themselves. The `made_up` tokens after the
    first step are not run: each side adds that many rows to its own KV cache, copied from those of that step.
    """

    name: str
    inputs: Mapping[str, Array]
    steps: tuple[int, ...] = ()
    real: bool = False  # made from real text, images or audio, not from noise
    fresh: bool = False  # must be computed anew, even where an earlier case had the same encoder input
    made_up: int = 0
    first_layers_of: str | None = None  # an axis: the run ends after the first layers of those that read it

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}

    def spans(self, tokens: str) -> list[slice]:
        """The part of the input `tokens` that each call gets."""
        steps = self.steps or (self.inputs[tokens].shape[-1],)
        ends = (end + self.made_up * (index > 0) for index, end in enumerate(accumulate(steps)))
        return [slice(end - length, end) for length, end in zip(steps, ends, strict=True)]

    def made_up_rows(self, *, of_values: bool) -> tuple[Array, Array]:
        """The row of the cache that each made-up one copies, counted from its end, and a factor for each, 1 on average.

        They come from the later half of the prompt, which has no padding, and in runs: were old and new rows alike,
        it would not show which of them are attended to. A long sum of like terms rounds the same way at each, which no
        real one does, so the longer the cache, the more its values vary.
        """
        sources, index = (self.steps[0] + 1) // 2, np.arange(self.made_up)
        spread = self.made_up / 2048 if of_values else 1 / 128
        factors = 1 + spread * (index * 619 % 1009 / 504 - 1)
        return index * sources // self.made_up - sources, factors.astype(np.float32)


Result = TypeVar("Result")
_CAPACITY = 8


class EncoderMemo(Generic[Result]):
    """An encoder's latest results, by its exact inputs, for the cases that share them."""

    def __init__(self) -> None:
        self._results: dict[tuple[object, ...], Result] = {}

    def recall(self, case: Case, names: Iterable[str], compute: Callable[[], Result]) -> Result:
        key = tuple((case.inputs[name].shape, case.inputs[name].tobytes()) for name in names)
        result = self._results.pop(key) if key in self._results and not case.fresh else compute()
        self._results[key] = result
        if len(self._results) > _CAPACITY:
            del self._results[next(iter(self._results))]
        return result


@dataclass(frozen=True)
class Audio:
    wave: Array  # mono, float32, within -1 and 1
    rate: int


@dataclass(frozen=True)
class Message:
    """One turn of a chat. Each part is a text, an image or audio."""

    role: str
    parts: tuple[str | Array | Audio, ...]


@dataclass(frozen=True)
class ChatSample:
    """`untiled` asks a processor not to cut an image into tiles, each of which costs as much as the whole."""

    source: str
    messages: tuple[Message, ...]
    untiled: bool = False

    @property
    def images(self) -> list[Array]:
        return [part for message in self.messages for part in message.parts if isinstance(part, np.ndarray)]

    @property
    def audio(self) -> list[Audio]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Audio)]


@dataclass(frozen=True)
class RawBatch:
    """The rows of one case. A model takes the kinds that it has a use for."""

    name: str
    texts: tuple[str, ...] = ()
    text_pairs: tuple[str, ...] = ()  # the second text of each row, if the rows are pairs
    images: tuple[Array, ...] = ()  # height x width x RGB, uint8
    audio: tuple[Audio, ...] = ()
    chat: ChatSample | None = None


@dataclass(frozen=True)
class TextSample:
    source: str  # the file's name
    line: int
    text: str
    pair: str | None = None


@dataclass(frozen=True)
class ImageSample:
    source: str
    image: Array


@dataclass(frozen=True)
class AudioSample:
    source: str
    audio: Audio


@dataclass(frozen=True)
class ArraySample:
    """The inputs of one run. If `positional`, their names are only the file's, and their order counts."""

    source: str
    arrays: Arrays
    positional: bool = False


RawSample = TextSample | ImageSample | AudioSample | ChatSample
Sample = RawSample | ArraySample
