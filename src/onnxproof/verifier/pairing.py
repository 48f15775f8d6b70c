"""Lines up two runs of a case, step by step, with the mask that says which positions are padding."""

from onnxproof.comparison.distance import Pair
from onnxproof.core.case import Array, Case
from onnxproof.core.signature import Output, Signature
from onnxproof.processes.spool import Spooled


def pair_up(signature: Signature, case: Case, output: Output, actual: Spooled, desired: Spooled) -> list[Pair]:
    steps = zip(actual.output(output.name), desired.output(output.name), strict=False)
    return [
        Pair(ours, theirs, _mask(signature, case, output, step, theirs)) for step, (ours, theirs) in enumerate(steps)
    ]


def _mask(signature: Signature, case: Case, output: Output, step: int, result: Array) -> Array | None:
    if output.mask is None or output.mask not in case.inputs:
        return None
    mask = case.inputs[output.mask] != 0
    if signature.decoding and not signature.decoding.has_encoder:
        mask = mask[:, case.spans(signature.decoding.tokens)[step]]
    return mask if result.shape[: mask.ndim] == mask.shape else None
