"""Lines up two runs of a case, step by step, with the mask that says which positions are padding."""

from dataclasses import replace

import numpy as np

from onnxproof.comparison.distance import Pair
from onnxproof.comparison.values import paired
from onnxproof.core.case import Array, Case
from onnxproof.core.signature import Output, OutputKind, Signature
from onnxproof.graphs.program import LOGIT_COLUMNS
from onnxproof.processes.spool import Spooled

_LOWEST_FLOAT16 = float(np.finfo(np.float16).min)


def pair_up(signature: Signature, case: Case, output: Output, actual: Spooled, desired: Spooled) -> list[Pair]:
    pairs = []
    for step, (ours, theirs) in enumerate(zip(actual.output(output.name), desired.output(output.name), strict=False)):
        columns = [_columns(each, step) if output.name == "logits" else None for each in (actual, desired)]
        on_one_token = _on_one_token(signature, case, step, [ours, theirs], columns)
        pairs.append(on_one_token or paired(ours, theirs, _mask(signature, case, output, step, theirs)))
    return pairs


def _columns(result: Spooled, step: int) -> Array | None:
    return next(iter(Spooled(result.steps[step : step + 1]).output(LOGIT_COLUMNS)), None)


def _on_one_token(
    signature: Signature, case: Case, step: int, logits: list[Array], columns: list[Array | None]
) -> Pair | None:
    """The logits of one token in each row, where a side gives no more. None if the shapes do not allow for that."""
    given = [each for each in columns if each is not None]
    if not (given and signature.decoding):
        return None
    span, rows = case.spans(signature.decoding.tokens)[step], np.arange(len(given[0]))
    count = span.stop - span.start
    if any(each.shape[:2] not in ((len(rows), 1), (len(rows), count)) for each in logits):
        return None
    counts = given[0] == given[-1]
    for each, own in zip(logits, columns, strict=True):
        if own is None and each.shape[1] == 1:  # saved from an original that gave one token's too
            counts &= given[0] == count - 1
    for spec in signature.inputs:
        if spec.role == "mask" and signature.is_stepped(spec) and spec.name in case.inputs:
            counts &= case.inputs[spec.name][:, span][rows, given[0]] != 0
    ours, theirs = (each if each.shape[1] == 1 else each[rows, given[0], None] for each in logits)
    return paired(ours, theirs, counts[:, None])


def _mask(signature: Signature, case: Case, output: Output, step: int, result: Array) -> Array | None:
    if output.mask is None or output.mask not in case.inputs:
        return None
    mask = case.inputs[output.mask] != 0
    if signature.media and signature.decoding and case.real:  # nobody reads what follows an image's own tokens
        mask &= case.inputs[signature.decoding.tokens] != signature.media.placeholder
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
