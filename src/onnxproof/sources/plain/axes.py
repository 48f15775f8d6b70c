"""Which axes are dynamic, and which of them are one: as stated, as the samples vary, or as a graph declares."""

import re
from collections.abc import Collection, Mapping, Sequence

from onnxproof.core.case import Arrays
from onnxproof.core.errors import OnnxproofError

Place = tuple[str, int]  # an input, and one of its axes
_MADE_UP = re.compile(r".*\b[su]\d+\b.*")  # by a tracer
_EXAMPLE = "such as {'x': {0: 'batch_size'}}"


def stated_axes(stated: object, sample: Arrays, outputs: Collection[str]) -> dict[Place, str]:
    """Entries for outputs, which torch.onnx.export wants, are passed over: their axes follow from the inputs'."""
    if not isinstance(stated, Mapping):
        raise OnnxproofError(f"The dynamic axes are a {type(stated).__name__}. Give a mapping, {_EXAMPLE}.")
    places = {}
    for name, axes in stated.items():
        if name not in sample:
            if name in outputs:
                continue
            raise OnnxproofError(f"dynamic_axes has {name}, which is not an input. Choose from: {', '.join(sample)}.")
        if not isinstance(axes, Mapping) or not all(isinstance(each, str) and each for each in axes.values()):
            raise OnnxproofError(f"dynamic_axes gives {name} {axes!r}. Give a name for each axis, {_EXAMPLE}.")
        rank = sample[name].ndim
        for index, axis in axes.items():
            if not isinstance(index, int) or not -rank <= index < rank:
                raise OnnxproofError(f"dynamic_axes names axis {index!r} of {name}, which has {rank} axes. Correct it.")
            places[name, index % rank] = axis
    return places


def name_axes(
    samples: Sequence[Arrays], stated: Mapping[Place, str], declared: Mapping[Place, str]
) -> dict[Place, str]:
    """Axes that vary together in the samples share a name, unless they were given different ones."""
    sizes = {
        (name, index): tuple(sample[name].shape[index] for sample in samples)
        for name, array in samples[0].items()
        for index in range(array.ndim)
    }
    first: dict[str, Place] = {}
    for place, axis in stated.items():
        other = first.setdefault(axis, place)
        if sizes[other] != sizes[place]:
            raise OnnxproofError(
                f"dynamic_axes calls both axis {other[1]} of {other[0]} and axis {place[1]} of {place[0]} {axis}, "
                "and their sizes differ in the samples. Give them different names."
            )
    names = dict(stated)
    symbols: dict[tuple[str | None, tuple[int, ...]], str] = {
        (None, sizes[place]): axis for place, axis in stated.items() if len(set(sizes[place])) > 1
    }
    for place, seen in sizes.items():
        symbol = declared.get(place)
        if place not in names and (symbol or len(set(seen)) > 1):
            if (symbol, seen) not in symbols:
                usual = symbol if symbol and not _MADE_UP.fullmatch(symbol) else _usual_name(place, samples[0])
                symbols[symbol, seen] = f"{place[0]}_axis_{place[1]}" if usual in names.values() else usual
            names[place] = symbols[symbol, seen]
    return {place: names[place] for place in sizes if place in names}


def _usual_name(place: Place, sample: Arrays) -> str:
    name, index = place
    by_rank = {2: {1: "sequence_length"}, 3: {1: "sequence_length"}, 4: {2: "height", 3: "width"}}
    return ({0: "batch_size"} | by_rank.get(sample[name].ndim, {})).get(index, f"{name}_axis_{index}")
