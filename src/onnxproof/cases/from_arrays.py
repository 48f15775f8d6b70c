"""Turns the user's own arrays into cases. They are completed, and never cut, padded or rounded."""

import numpy as np

from onnxproof.cases.conformance import axis_sizes, require_known, require_runnable_size
from onnxproof.cases.fit import fit_sample
from onnxproof.comparison.arrays import arithmetic_dtype
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import DECODER_TOKENS
from onnxproof.core.samples import ArraySample
from onnxproof.core.signature import Input, Signature

FILLED_ROLES = ("mask", "segments", "positions")


def sample_case(signature: Signature, name: str, arrays: Arrays, seed: int) -> Case:
    require_known(signature, name, arrays)
    arrays = {key: numbers(f"{key} in {name}", array) for key, array in arrays.items()}
    if missing := [each for each in _needed(signature) if each not in arrays]:
        raise OnnxproofError(f"{name} lacks {missing[0]}, which the model needs. Add it.")
    sizes = axis_sizes(signature, name, {key: array.shape for key, array in arrays.items()})
    require_runnable_size(signature, name, sizes)
    for key, array in arrays.items():
        _check_values(name, signature.input(key), array)
    # With its own sizes fixed, fitting only adds what is missing.
    return fit_sample(signature.with_fixed(sizes), name, arrays, seed)


def by_input_name(signature: Signature, sample: ArraySample) -> Arrays:
    """Arrays without names stand for all the inputs in order, or for those that cannot be filled in."""
    known = [spec.name for spec in signature.inputs]
    if not sample.positional or set(sample.arrays) <= set(known):
        return sample.arrays
    for names in (known, _needed(signature)):
        if len(names) == len(sample.arrays):
            return dict(zip(names, sample.arrays.values(), strict=True))
    raise OnnxproofError(
        f"{sample.source} has {len(sample.arrays)} unnamed arrays for the inputs {', '.join(known)}. "
        "Save them under the inputs' names, as .npz or .safetensors."
    )


def numbers(what: str, array: Array) -> Array:
    dtype = arithmetic_dtype(array.dtype)
    if dtype.kind not in "biuf" or not array.size:
        raise OnnxproofError(f"{what} holds no numbers. Give an array or a tensor, such as a processor returns.")
    return np.asarray(array, dtype.newbyteorder("="), order="C")


def _needed(signature: Signature) -> list[str]:
    return [spec.name for spec in signature.inputs if spec.role not in FILLED_ROLES and spec.name != DECODER_TOKENS]


def _check_values(name: str, spec: Input, array: Array) -> None:
    dtype = np.dtype(spec.dtype)
    if dtype.kind != "f" and array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.round(array))).all():
        raise OnnxproofError(f"{spec.name} in {name} has fractions, and the model takes {spec.dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if (np.isinf(converted) != np.isinf(array) if dtype.kind == "f" else converted != array).any():
        raise OnnxproofError(f"{spec.name} in {name} has values that do not fit {spec.dtype}, which the model takes.")
    if spec.role == "mask" and spec.high and not array.any():
        raise OnnxproofError(f"{spec.name} in {name} is all zeros, which leaves nothing to compare. Mark tokens by 1.")
