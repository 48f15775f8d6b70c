"""What a module's samples say: how to call it with named tensors, which axes are dynamic, and its inputs' values."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch

from onnxproof.cases.fit import numbers
from onnxproof.comparison.arrays import as_array
from onnxproof.core.case import Array, Arrays, ArraySample
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.signature import Input
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal

InputAxis = tuple[str, int]  # an input, and one of its axes
AxisNames = Mapping[InputAxis, str]
_USUAL_NAMES = {(2, 1): "sequence_length", (3, 1): "sequence_length", (4, 2): "height", (4, 3): "width"}  # by rank
_MADE_UP = re.compile(r".*\b[su]\d+\b.*")  # by a tracer
_EXAMPLE = "such as {'x': {0: 'batch_size'}}"


class Slot(str):
    """The name of a tensor, in its place among the arguments."""


@dataclass(frozen=True)
class ModuleCall:
    """Arguments by name, with a Slot for each tensor. Those in `positional` are passed in that order."""

    arguments: Mapping[str, Any]
    positional: tuple[str, ...] = ()

    def make(self, module: torch.nn.Module, inputs: Tensors) -> Any:
        filled = with_leaves("", self.arguments, lambda _, leaf: inputs.get(leaf) if isinstance(leaf, Slot) else leaf)
        keywords = {name: value for name, value in filled.items() if name not in self.positional}
        # The fused kernels of nn.Transformer have no ONNX form, and leave other values under padding.
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            # TorchScript would fuse its operators from the third call on.
            with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                return module(*(filled[name] for name in self.positional), **keywords)
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)


def positional_names(module: torch.nn.Module, count: int) -> tuple[str, ...]:
    names = [
        each.name for each in _parameters(module) if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return tuple(names[index] if index < len(names) else f"input_{index}" for index in range(count))


def takes_keywords(module: torch.nn.Module, names: Sequence[str]) -> bool:
    """Whether `forward` knows any of the names. A graph's inputs may have others, as `input` for `forward(x)`."""
    return any(each.kind is each.VAR_KEYWORD or each.name in names for each in _parameters(module))


def _parameters(module: torch.nn.Module) -> list[inspect.Parameter]:
    if schema := getattr(module.forward, "schema", None):  # TorchScript
        names = (each.name.partition(".")[0] for each in schema.arguments[1:])
        return [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return list(inspect.signature(module.forward).parameters.values())


class CalledModule(TorchOriginal):
    """A module as an original that is called as `call` says.

    A result without names gets `output_names`, in order. `named_result` says which kind the last one was, and
    `dropped` what it held beside tensors.
    """

    def __init__(self, module: torch.nn.Module, call: ModuleCall, output_names: Sequence[str] = ()) -> None:
        super().__init__(module)
        self._called, self._call, self._output_names = module, call, output_names
        self.named_result, self.dropped = False, list[str]()

    def forward(self, inputs: Tensors) -> Tensors:
        result = self._call.make(self._called, inputs)
        tensors = {path: leaf for path, leaf in leaves("", result) if isinstance(leaf, torch.Tensor)}
        self.named_result = named_fields(result) is not None
        others = ((path, leaf) for path, leaf in leaves("", result) if path not in tensors)
        prefix = "" if self.named_result else "output_"
        self.dropped = [f"{prefix}{path} ({'None' if x is None else type(x).__name__})" for path, x in others]
        if self.named_result:
            return tensors
        by_place = [f"output_{path}" if path else "output" for path in tensors]
        return dict(zip([*self._output_names, *by_place[len(self._output_names) :]], tensors.values(), strict=False))

    def needs_descending(self, arrays: Arrays, name: str) -> bool:
        """Whether it refuses a sample with that row of integers in rising order."""
        values = arrays[name]
        if values.ndim != 1 or values.dtype.kind != "i" or len(set(values)) < 2 or (np.diff(values) > 0).any():
            return False
        try:
            self.try_inputs(arrays | {name: values[::-1]})
        except MemoryError:
            raise
        except Exception:  # the user's code may refuse in any way
            return True
        return False

    def try_sample(self, what: str, arrays: Arrays, advice: str) -> Tensors:
        shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in arrays.items())
        with explained(f"{type(self._called).__name__} rejects {what} ({shapes})", advice):
            return self.try_inputs(arrays)


def named_fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else None


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What tuples, lists, mappings and dataclasses hold, under dotted names such as `state.0`."""
    if (children := _children(value)) is None:
        yield name, value
    else:
        for key, child in children.items():
            yield from leaves(_dotted(name, key), child)


def with_leaves(name: str, value: Any, change: Callable[[str, Any], Any]) -> Any:
    """The same nesting in new containers, each leaf replaced by `change(name, leaf)`."""
    if (children := _children(value)) is None:
        return change(name, value)
    changed = {key: with_leaves(_dotted(name, key), child, change) for key, child in children.items()}
    if is_dataclass(value):
        rebuilt = copy.copy(value)
        for key, child in changed.items():
            object.__setattr__(rebuilt, key, child)  # it may be frozen
        return rebuilt
    if isinstance(value, Mapping):
        return changed
    return type(value)(**changed) if hasattr(value, "_fields") else type(value)(changed.values())


def _children(value: Any) -> Mapping[Any, Any] | None:
    fields = named_fields(value)
    return dict(enumerate(value)) if fields is None and isinstance(value, list | tuple) else fields


def _dotted(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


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
        if _is_picture_for_detector(module, sample):
            values = ([sample],)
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


def _is_picture_for_detector(module: torch.nn.Module, sample: object) -> bool:
    """torchvision's detectors take a list of pictures, which as `inputs` is a list of samples."""
    is_detector = type(getattr(module, "transform", None)).__name__ == "GeneralizedRCNNTransform"
    return is_detector and getattr(sample, "ndim", None) == 3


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


def name_axes(samples: Sequence[Arrays], stated: AxisNames, declared: AxisNames) -> dict[InputAxis, str]:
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
                (name, index), own = place, f"{place[0]}_axis_{place[1]}"
                by_place = _USUAL_NAMES.get((samples[0][name].ndim, index), own) if index else "batch_size"
                usual = symbol if symbol and not _MADE_UP.fullmatch(symbol) else by_place
                symbols[symbol, seen] = own if usual in names.values() else usual
            names[place] = symbols[symbol, seen]
    return {place: names[place] for place in sizes if place in names}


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
