"""What a module's samples say: how to call it, which axes are dynamic or shared, and which values its inputs hold."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxproof.cases.fit import numbers
from onnxproof.comparison.arrays import as_array
from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.samples import ArraySample
from onnxproof.core.signature import Input
from onnxproof.sources.plain.call import ModuleCall, Slot, leaves, positional_names, takes_keywords, with_leaves

InputAxis = tuple[str, int]  # an input, and one of its axes
_MADE_UP = re.compile(r".*\b[su]\d+\b.*")  # by a tracer
_EXAMPLE = "such as {'x': {0: 'batch_size'}}"


@dataclass(frozen=True)
class ModuleSamples:
    """How to call the module, and each sample's arrays by its name. Those `from_files` are cases already."""

    call: ModuleCall
    arrays: Mapping[str, Arrays]
    from_files: bool = False

    @property
    def first(self) -> Arrays:
        return next(iter(self.arrays.values()))


def as_list(inputs: object) -> list[object]:
    """A list is several samples; anything else is one."""
    if inputs is None:
        return []
    return inputs if isinstance(inputs, list) else [inputs]


def read_samples(module: torch.nn.Module, samples: Sequence[object]) -> ModuleSamples:
    named = {f"sample_{number}": sample for number, sample in enumerate(samples, 1)}
    read = {name: _read(module, name, sample) for name, sample in named.items()}
    call, first = read["sample_1"]
    for name, (other_call, arrays) in read.items():
        if arrays.keys() != first.keys():
            raise OnnxproofError(
                f"{name} has the tensors {', '.join(arrays)}, and sample_1 has {', '.join(first)}. "
                "One graph has one set of inputs: give the same in each sample."
            )
        for key, array in arrays.items():
            if (array.ndim, array.dtype) != (first[key].ndim, first[key].dtype):
                raise OnnxproofError(
                    f"{key} is {array.dtype} {list(array.shape)} in {name}, and {first[key].dtype} "
                    f"{list(first[key].shape)} in sample_1. Give it one type and one number of axes. A list holds "
                    "several samples; for several arguments, use a tuple."
                )
        ours, theirs = dict(leaves("", call.arguments)), dict(leaves("", other_call.arguments))
        if differing := [key for key in ours | theirs if not _same(ours.get(key), theirs.get(key))]:
            raise OnnxproofError(
                f"{differing[0]} differs between sample_1 and {name}. It is no tensor, so it is a constant of the "
                "graph: give one value, or make it a tensor."
            )
    from_files = all(isinstance(sample, ArraySample) for sample in samples)
    return ModuleSamples(call, {name: arrays for name, (_, arrays) in read.items()}, from_files)


def _read(module: torch.nn.Module, name: str, sample: object) -> tuple[ModuleCall, Arrays]:
    if isinstance(sample, ArraySample):
        sample = tuple(sample.arrays.values()) if sample.positional else sample.arrays
    if isinstance(sample, ModuleCall):
        arguments, positional = sample.arguments, sample.positional
    elif isinstance(sample, Mapping):
        arguments = {str(key): value for key, value in sample.items()}
        positional = () if takes_keywords(module, list(arguments)) else tuple(arguments)
    else:
        values = sample if type(sample) in (tuple, list) and isinstance(sample, Sequence) else (sample,)
        positional = positional_names(module, len(values))
        arguments = dict(zip(positional, values, strict=True))
    arrays: Arrays = {}

    def take(key: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor | np.ndarray):
            return leaf
        array = numbers(f"{key} in {name}", as_array(leaf)).reshape(tuple(leaf.shape))
        arrays[key] = np.array(array, np.float32 if array.dtype.kind == "f" else array.dtype)
        return Slot(key)

    call = ModuleCall(with_leaves("", arguments, take), positional)
    if not arrays:
        raise OnnxproofError(
            f"{name} holds no tensor. Give a tensor, a tuple of forward's arguments, a mapping of them by name, "
            "or a list of such samples."
        )
    return call, arrays


def _same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and bool(first == second))


def stated_axes(stated: object, sample: Arrays, outputs: Collection[str]) -> dict[InputAxis, str]:
    """The user's `dynamic_axes`, checked. Entries for outputs, which torch.onnx.export wants, are passed over."""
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
    samples: Sequence[Arrays], stated: Mapping[InputAxis, str], declared: Mapping[InputAxis, str]
) -> dict[InputAxis, str]:
    """A name for each dynamic axis. Those that vary together share one, unless they were given different ones."""
    sizes = {
        (name, index): tuple(sample[name].shape[index] for sample in samples)
        for name, array in samples[0].items()
        for index in range(array.ndim)
    }
    first: dict[str, InputAxis] = {}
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


def _usual_name(place: InputAxis, sample: Arrays) -> str:
    name, index = place
    by_rank = {2: {1: "sequence_length"}, 3: {1: "sequence_length"}, 4: {2: "height", 3: "width"}}
    return ({0: "batch_size"} | by_rank.get(sample[name].ndim, {})).get(index, f"{name}_axis_{index}")


def input_like(name: str, arrays: Sequence[Array], shape: tuple[int | str, ...]) -> tuple[Input, str | None]:
    """The input, and a note if its generated values go beyond the samples'."""
    dtype = arrays[0].dtype
    if shape and (dtype.kind == "b" or "mask" in name.lower()) and (ends := _mask_values(arrays)):
        return Input(name, dtype.name, "mask", shape, *ends), None
    finite = np.concatenate([array[np.isfinite(array)] for array in arrays])
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low < high:
        return Input(name, dtype.name, "values", shape, low, high), None
    # One value shows nothing: a graph that ignores the input would agree.
    nearer_zero = low / 2 if dtype.kind == "f" else float(low - np.sign(low))
    least, most = sorted((low, nearer_zero)) if low else (0.0, 1.0)
    note = (
        f"{name} is {low:g} throughout the samples, so it was also tried from {least:g} to {most:g}. "
        "Give real samples, or --val-range (val_range= in Python)."
    )
    return Input(name, dtype.name, "values", shape, least, most), note


def _mask_values(arrays: Sequence[Array]) -> tuple[float, float] | None:
    """The values that mark a position as left out and as kept. Some masks keep by 0, as those that are added do."""
    values = {float(value) for array in arrays for value in np.unique(array)[:3]}
    if len(values) == 2 and 0 in values and min(values) < 0:
        return min(values), 0
    if not values <= {0, 1}:
        return None
    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    # No row is left out entirely, and the longest row is not padded. Failing that, padding is on the right.
    whole = {float(row[0]) for each in rows for row in each[(each == each[:, :1]).all(axis=1)]}
    kept = whole.pop() if len(whole) == 1 else float(np.concatenate([each[:, 0] for each in rows]).mean() >= 0.5)
    return 1 - kept, kept
