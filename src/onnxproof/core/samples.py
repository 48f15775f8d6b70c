"""Text, images and audio as people have them, before a model's processor turns them into arrays."""

from dataclasses import dataclass

from onnxproof.core.case import Array, Arrays


@dataclass(frozen=True)
class Audio:
    wave: Array  # mono, float32, within -1 and 1
    rate: int


@dataclass(frozen=True)
class RawBatch:
    """The rows of one case. A model takes the kinds that it has a use for."""

    name: str
    texts: tuple[str, ...] = ()
    text_pairs: tuple[str, ...] = ()  # the second text of each row, if the rows are pairs
    images: tuple[Array, ...] = ()  # height x width x RGB, uint8
    audio: tuple[Audio, ...] = ()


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


RawSample = TextSample | ImageSample | AudioSample
Sample = RawSample | ArraySample
