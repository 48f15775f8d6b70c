"""Keeps generated values within what `--val-range` allows."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxproof.cases.conformance import require_known
from onnxproof.cases.fit import FILLED_ROLES
from onnxproof.cases.given import EVERY_INPUT, Range
from onnxproof.core.case import Array, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Untested
from onnxproof.core.signature import Input, Signature

_FLAG = "--val-range"


class ValueRanges:
    """The ranges of a model's inputs. Cases are built from `signature`, and then go through `bound`."""

    def __init__(self, signature: Signature, ranges: Mapping[str, Range]) -> None:
        require_known(signature, _FLAG, set(ranges) - {EVERY_INPUT})
        self._ends: dict[str, tuple[float, float]] = {}
        inputs = []
        for spec in signature.inputs:
            # Masks, segments and positions give a case its structure, so they are bounded only by name.
            if asked := ranges.get(spec.name, None if spec.role in FILLED_ROLES else ranges.get(EVERY_INPUT)):
                low, high = self._ends[spec.name] = _ends(spec, asked)
                spec = replace(spec, low=low, high=high)
            inputs.append(spec)
        self.signature = replace(signature, inputs=tuple(inputs))

    @property
    def untested(self) -> list[Untested]:
        return [
            Untested(what=f"generated {name} outside [{low:g}, {high:g}]", why=f"{_FLAG} was given")
            for name, (low, high) in self._ends.items()
        ]

    def bound(self, case: Case) -> Case:
        bounded = {name: _within(case.inputs[name], *ends) for name, ends in self._ends.items()}
        return replace(case, inputs={**case.inputs, **bounded})

    def admit(self, case: Case) -> bool:
        return all(
            np.array_equal(_within(case.inputs[name], *ends), case.inputs[name]) for name, ends in self._ends.items()
        )


def _within(array: Array, low: float, high: float) -> Array:
    if array.dtype.kind == "f":
        return np.asarray(np.clip(array, low, high))
    # Wrapped around, since clipping would make nearly all ids the same.
    first, values = int(low), array.astype(np.int64)
    return np.asarray(first + (values - first) % (int(high) - first + 1), array.dtype)


def _ends(spec: Input, asked: Range) -> tuple[float, float]:
    least, most = _possible(spec)
    own = (least, most) if spec.role in ("tokens", "positions") else (spec.low, spec.high)
    low, high = (usual if given is None else given for usual, given in zip(own, asked, strict=True))
    shown = f"{_FLAG} gives {spec.name} the range [{low:g}, {high:g}]"
    if np.dtype(spec.dtype).kind != "f":
        low, high = math.ceil(low), math.floor(high)
    if low > high:
        raise OnnxproofError(f"{shown}, which holds no {spec.dtype} value. Widen it.")
    if low < least or high > most:
        raise OnnxproofError(
            f"{shown}, and it takes [{least:g}, {most:g}]. Narrow it, or name the input that it is for: name:[0,1]."
        )
    if spec.role == "mask" and high < 1:
        raise OnnxproofError(f"{shown}, which leaves nothing to compare. Include 1.")
    return low, high


def _possible(spec: Input) -> tuple[float, float]:
    dtype = np.dtype(spec.dtype)
    if spec.vocabulary:
        return 0, spec.vocabulary.size - 1
    if spec.role in ("mask", "segments", "boxes") or dtype.kind == "b":
        return spec.low, spec.high
    if dtype.kind == "f":
        most = float(min(np.finfo(dtype).max, np.finfo(np.float32).max / 2))  # the range's width must be finite too
        return -most, most
    exact = 2**53  # ranges are read as floats
    return 0 if spec.role == "positions" else max(np.iinfo(dtype).min, -exact), min(np.iinfo(dtype).max, exact)
