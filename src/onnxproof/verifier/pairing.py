"""Lines up two runs of a case, step by step, with the mask that says which positions are padding."""

from dataclasses import replace

import numpy as np

from onnxproof.comparison.distance import Pair
from onnxproof.comparison.values import paired
from onnxproof.core.case import Array, Case
from onnxproof.core.signature import Output, OutputKind, Signature
from onnxproof.processes.spool import Spooled

_LOWEST_FLOAT16 = float(np.finfo(np.float16).min)


def pair_up(signature: Signature, case: Case, output: Output, actual: Spooled, desired: Spooled) -> list[Pair]:
    steps = zip(actual.output(output.name), desired.output(output.name), strict=False)
    return [
        paired(ours, theirs, _mask(signature, case, output, step, theirs)) for step, (ours, theirs) in enumerate(steps)
    ]


def _mask(signature: Signature, case: Case, output: Output, step: int, result: Array) -> Array | None:
    if output.mask is None or output.mask not in case.inputs:
        return None
    mask = case.inputs[output.mask] != 0
    if signature.decoding and any(signature.is_stepped(spec) for spec in signature.inputs if spec.name == output.mask):
        mask = mask[:, case.spans(signature.decoding.tokens)[step]]
    return mask if result.shape[: mask.ndim] == mask.shape else None


def widened(pair: Pair) -> Pair:
    """With a half-precision output in float32, where the original gives float32."""
    if pair.desired.dtype != np.float32 or pair.actual.dtype.name not in ("float16", "bfloat16"):
        return pair
    wide = pair.actual.astype(np.float32)
    if wide.shape == pair.desired.shape:  # a score that is masked out cannot be as low in float16
        wide = np.where((wide == _LOWEST_FLOAT16) & (pair.desired <= -1e30), pair.desired, wide)
    return replace(pair, actual=wide)


def with_classes_last(pairs: list[Pair], kind: OutputKind) -> list[Pair]:
    """A segmentation model gives its scores as [rows, classes, height, width]."""
    if kind != "pixel_scores" or pairs[0].desired.ndim != 4:
        return pairs
    return [Pair(np.moveaxis(pair.actual, 1, -1), np.moveaxis(pair.desired, 1, -1)) for pair in pairs]
