"""Completes the user's arrays with the state that a module starts with."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxproof.core.case import Array, ArraySample, Sample
from onnxproof.core.signature import Signature


def with_initial_state(sample: Sample, signature: Signature, state: Mapping[str, Array]) -> Sample:
    """State that the sample gives stays. An axis that the state shares with an argument takes that one's size."""
    if not (state and isinstance(sample, ArraySample)):
        return sample
    arrays, arguments = sample.arrays, [spec.name for spec in signature.inputs if spec.name not in state]
    if sample.positional:
        if len(arrays) != len(arguments):
            return sample
        arrays = dict(zip(arguments, arrays.values(), strict=True))
    sizes = signature.sizes_of({name: array.shape for name, array in arrays.items()})
    added = {}
    for spec in (spec for spec in signature.inputs if spec.name in state):
        own = state[spec.name]
        shape = [
            sizes.get(str(axis), 1) if size == 1 else size for axis, size in zip(spec.shape, own.shape, strict=True)
        ]
        added[spec.name] = np.broadcast_to(own, shape).copy()
    return replace(sample, arrays=added | arrays, positional=False)
