"""Which agreement each task cares about. It is reported beside the numeric error, and never excuses it."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxproof.comparison.agreement import least_cosine, matched_boxes, top_choices
from onnxproof.comparison.distance import Pair
from onnxproof.core.signature import Signature


def task_metrics(
    signature: Signature, output: str, pairs: Sequence[Pair], margin: float, pairs_of: Callable[[str], Sequence[Pair]]
) -> dict[str, float]:
    """`pairs_of` gives the other outputs of the same case."""
    if output == "pred_boxes":
        return next((matched_boxes(pairs[0], scores) for scores in pairs_of("logits")), {})
    if "logits" in output and pairs[0].desired.ndim == 4 and "segmentation" in str(signature.task):
        pairs = [Pair(np.moveaxis(pair.actual, 1, -1), np.moveaxis(pair.desired, 1, -1)) for pair in pairs]
    if "logits" in output and pairs[0].desired.shape[-1:] != (1,):
        return top_choices(pairs, margin)
    if "embed" in output or output == "last_hidden_state":
        return least_cosine(pairs)
    return {}
