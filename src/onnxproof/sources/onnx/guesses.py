"""Sizes for the open dimensions of a graph's inputs, the likeliest first."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from onnxproof.core.signature import AxisKind, Input
from onnxproof.sources.onnx.side_files import SideFiles
from onnxproof.sources.onnx.usage import Usage

_MOST_GUESSES = 150
_USUAL = {
    "batch": [2, 1],
    "channels": [3, 1, 4],
    "side": [64, 224, 32, 256, 384, 28, 512, 8],
    "samples": [16000],
    "length": [16, 8, 4, 1, 64, 80, 128, 3000, 16000],
}
_FLAGS = {
    "batch": ("batch_size",),
    "channels": ("num_channels",),
    "side": ("height", "width"),
    "samples": ("audio_sequence_length",),
    "length": ("sequence_length", "feature_size", "nb_max_frames"),
}


def _meaning(spec: Input, index: int) -> str:
    name, rank = str(spec.shape[index]).lower(), len(spec.shape)
    if "batch" in name or (index < rank - 1 and (index == 0 or spec.role == "tokens")):
        return "batch"
    if rank > 3 and spec.role in ("pixels", "values"):
        declares_channels = any(isinstance(size, int) for size in spec.shape[1:]) or "channel" in str(spec.shape[-1])
        return "channels" if "channel" in name or (index == 1 and not declares_channels) else "side"
    return "samples" if spec.role == "waveform" else "length"


def kind_of(axis: str, inputs: Sequence[Input]) -> AxisKind:
    meanings = {_meaning(spec, index) for spec in inputs for index, name in enumerate(spec.shape) if name == axis}
    return "side" if "side" in meanings else "batch" if "batch" in meanings else "length"


def guesses(
    inputs: Sequence[Input], open_axes: Sequence[str], usage: Usage, side: SideFiles, flags: Mapping[str, int]
) -> Iterator[dict[str, int]]:
    """Dimensions in like places get one size, since unnamed ones often must be equal."""
    places: dict[str, tuple[str, int]] = {}
    options: dict[tuple[str, int], list[int]] = {}
    for spec in inputs:
        for index, axis in enumerate(spec.shape):
            if isinstance(axis, str) and axis in open_axes and axis not in places:
                meaning = _meaning(spec, index)
                places[axis] = meaning, index - len(spec.shape) if meaning == "length" else 0
                sizes = options.setdefault(places[axis], [flags[flag] for flag in _FLAGS[meaning] if flag in flags])
                sizes += _sizes(meaning, usage.sizes_near(spec.name) if spec.role != "tokens" else [], side)
    lists = [list(dict.fromkeys(sizes)) for sizes in options.values()]
    combinations = (each for total in range(sum(map(len, lists)) + 1) for each in _ranked(lists, total))
    for chosen in islice(combinations, _MOST_GUESSES):
        by_place = dict(zip(options, chosen, strict=True))
        yield {axis: by_place[place] for axis, place in places.items()}
    for size in (16, 2, 1):
        yield dict.fromkeys(open_axes, size)


def _sizes(meaning: str, near: list[int], side: SideFiles) -> list[int]:
    frames = [2 * size for size in side.numbers("max_source_positions")]
    known = {
        "channels": [*side.numbers("num_channels"), *near],
        "side": side.numbers("image_size"),
        "length": [*side.numbers("num_mel_bins"), *frames, *near],
    }.get(meaning, [])
    return [_USUAL[meaning][0], *filter(None, known), *_USUAL[meaning][1:]]


def _ranked(lists: Sequence[Sequence[int]], total: int) -> Iterator[tuple[int, ...]]:
    """One size from each list, such that their ranks add up to `total`."""
    if not lists:
        yield from [()] if total == 0 else []
        return
    for rank, size in enumerate(lists[0][: total + 1]):
        yield from ((size, *rest) for rest in _ranked(lists[1:], total - rank))
