"""Turns the user's own inputs into cases. They are completed, and never cut, padded or rounded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxproof.cases.fit import fit_sample
from onnxproof.comparison.arrays import arithmetic_dtype, as_array
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_names import DECODER_TOKENS
from onnxproof.core.signature import Input, Signature

Samples = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_FILLED_ROLES = ("mask", "segments", "positions")


def read_samples(inputs: Samples | None) -> dict[str, Arrays]:
    """Each sample's arrays, under the name of its case."""
    samples = [] if inputs is None else inputs if isinstance(inputs, Sequence) else [inputs]
    named = {f"sample_{number}": sample for number, sample in enumerate(samples, 1)}
    return {name: read_arrays(name, sample) for name, sample in named.items()}


def read_arrays(name: str, sample: object) -> Arrays:
    if not isinstance(sample, Mapping) or not sample:
        found = "empty" if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
        raise OnnxproofError(
            f"{name} is {found}. Give a mapping of input name to array or tensor, such as a tokenizer returns."
        )
    return {key: _numbers(f"{key} in {name}", value) for key, value in sample.items()}


def sample_case(signature: Signature, name: str, arrays: Arrays, seed: int) -> Case:
    known = [spec.name for spec in signature.inputs]
    if unknown := [key for key in arrays if key not in known]:
        raise OnnxproofError(f"{name} has {unknown[0]}, which is not an input. The inputs are: {', '.join(known)}.")
    sizes: dict[str, int] = {}
    for spec in signature.inputs:
        if spec.name in arrays:
            _check_values(name, spec, arrays[spec.name])
            _check_shape(name, spec, arrays[spec.name].shape, sizes)
        elif spec.role not in _FILLED_ROLES and spec.name != DECODER_TOKENS:
            raise OnnxproofError(f"{name} lacks {spec.name}, which the model needs. Add it.")
    # With its own sizes fixed, fitting only adds what is missing.
    return fit_sample(signature.with_fixed(sizes), name, arrays, seed)


def _numbers(what: str, value: object) -> Array:
    try:
        array = as_array(value)
    except ValueError as error:
        raise OnnxproofError(f"{what} is not an array ({first_line(error)}). Pad its rows to one length.") from error
    dtype = arithmetic_dtype(array.dtype)
    if dtype.kind not in "biuf" or not array.size:
        raise OnnxproofError(f"{what} holds no numbers. Give an array or a tensor, such as a processor returns.")
    return np.array(array, np.float32 if dtype.kind == "f" else dtype)


def _check_values(name: str, spec: Input, array: Array) -> None:
    is_rounded = np.dtype(spec.dtype).kind != "f" and array.dtype.kind == "f"
    if is_rounded and not (np.isfinite(array) & (array == np.round(array))).all():
        raise OnnxproofError(f"{spec.name} in {name} has fractions, and the model takes {spec.dtype}.")


def _check_shape(name: str, spec: Input, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Records the size of each named axis in `sizes`, which later inputs must then match."""
    problem = f"{spec.name} in {name} has the shape {list(shape)}, and the model takes"
    wanted = f"[{', '.join(map(str, spec.shape))}]"
    if len(shape) != len(spec.shape):
        raise OnnxproofError(f"{problem} {len(spec.shape)} axes: {wanted}.")
    for axis, size in zip(spec.shape, shape, strict=True):
        if isinstance(axis, int) and axis != size:
            raise OnnxproofError(f"{problem} {wanted}.")
        if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
            raise OnnxproofError(f"{problem} {wanted}, where its other inputs have a {axis} of {sizes[axis]}.")
