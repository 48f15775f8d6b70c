"""Turns what a processor made into a case that suits the signature."""

from collections.abc import Mapping

import numpy as np

from onnxproof.cases.build import build_case, positions_from, resolve_sizes, shape_of
from onnxproof.cases.probes import DECODE_STEPS, Probe
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.signature import Input, Signature


def fit_sample(signature: Signature, name: str, arrays: Arrays, seed: int) -> Case:
    """Cut or pad to the sizes that the axes allow, and make the inputs that the processor does not."""
    given = signature.sizes_of({key: array.shape for key, array in arrays.items()})
    sizes = resolve_sizes(signature, {axis: signature.axes[axis].nearest(size) for axis, size in given.items()})
    inputs = dict(build_case(signature, Probe(name, sizes), seed).inputs)
    arrays = _with_left_padding_cut_first(arrays, inputs)
    for spec in signature.inputs:
        if spec.name in arrays:
            inputs[spec.name] = _resized(signature, spec, arrays[spec.name], shape_of(spec, sizes)).astype(spec.dtype)
        elif spec.role == "segments":
            inputs[spec.name] = np.zeros_like(inputs[spec.name])
    for spec in signature.inputs:
        if spec.role == "positions" and spec.name not in arrays and "attention_mask" in inputs:
            inputs[spec.name] = positions_from(inputs["attention_mask"]).astype(spec.dtype)
    return Case(name, inputs, decode_steps(signature, inputs), real=True)


def _with_left_padding_cut_first(arrays: Arrays, wanted: Arrays) -> Arrays:
    """Cutting at the end would leave a short, left-padded row nothing but its padding."""
    mask = arrays.get("attention_mask")
    if mask is None or mask.ndim != 2 or "attention_mask" not in wanted:
        return arrays
    length = min(wanted["attention_mask"].shape[1], mask.shape[1])
    columns = np.minimum(mask.argmax(axis=1), mask.shape[1] - length)[:, None] + np.arange(length)
    return {
        name: np.take_along_axis(array, columns, 1) if array.shape == mask.shape else array
        for name, array in arrays.items()
    }


def _resized(signature: Signature, spec: Input, array: Array, shape: tuple[int, ...]) -> Array:
    array = array[tuple(slice(size) for size in shape)]
    for index, (have, want) in enumerate(zip(array.shape, shape, strict=True)):
        widths = [(0, want - have if index == other else 0) for other in range(array.ndim)]
        axis = signature.axes.get(str(spec.shape[index]))
        if axis and axis.kind == "length" and spec.role in ("tokens", "mask", "segments"):
            array = np.pad(array, widths, constant_values=spec.vocabulary.pad if spec.vocabulary else 0)
        else:
            array = np.pad(array, widths, mode="wrap")
    return array


def decode_steps(signature: Signature, inputs: Mapping[str, Array]) -> tuple[int, ...]:
    """Decode the end of the text, but leave at least one real token of every row in the prompt."""
    if not signature.decoding or not signature.decoding.cached:
        return ()
    length = room = inputs[signature.decoding.tokens].shape[-1]
    if not signature.decoding.has_encoder and "attention_mask" in inputs:
        room -= int(inputs["attention_mask"].argmax(axis=-1).max())
    steps = DECODE_STEPS if room > sum(DECODE_STEPS) else (1,) * min(room - 1, 8)
    return (length - sum(steps), *steps)
