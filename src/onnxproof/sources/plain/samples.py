"""From the samples that a user holds to one way of calling the module, and each sample's arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxproof.cases.fit import numbers
from onnxproof.comparison.arrays import as_array
from onnxproof.core.case import Arrays
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.samples import ArraySample
from onnxproof.sources.plain.call import ModuleCall, Slot, leaves, positional_names, takes_keywords, with_leaves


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
