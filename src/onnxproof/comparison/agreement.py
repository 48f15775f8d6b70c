"""Agreement in the terms of the task: the same labels or tokens, embeddings that point the same way."""

from collections.abc import Sequence

import numpy as np

from onnxproof.comparison.distance import Pair
from onnxproof.core.case import Array


def top_choices(pairs: Sequence[Pair], margin: float) -> dict[str, float]:
    """Rows whose highest score is elsewhere. It is a near tie if the original rates both within `margin`."""
    rows = near_ties = different = 0
    for actual, desired in (block for pair in pairs for block in pair.blocks()):
        index = np.arange(len(desired))
        ours, theirs = actual.argmax(axis=1), desired.argmax(axis=1)
        with np.errstate(invalid="ignore"):
            close = desired[index, theirs] - desired[index, ours] <= margin
        rows += len(index)
        near_ties += int(((ours != theirs) & close).sum())
        different += int(((ours != theirs) & ~close).sum())
    return {"choices": rows, "choices_differing": different, "near_ties": near_ties} if rows else {}


def least_cosine(pairs: Sequence[Pair]) -> dict[str, float]:
    cosines = [_cosines(*block) for pair in pairs for block in pair.blocks()]
    return {"least_cosine": float(min(each.min() for each in cosines))} if cosines else {}


def _cosines(actual: Array, desired: Array) -> Array:
    ours, theirs = (np.nan_to_num(block.astype(np.float64), posinf=1e30, neginf=-1e30) for block in (actual, desired))
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    both_zero = (ours == theirs).all(axis=1).astype(np.float64)
    return np.asarray(np.divide(np.einsum("ij,ij->i", ours, theirs), lengths, out=both_zero, where=lengths > 0))
