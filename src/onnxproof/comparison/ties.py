"""Integer outputs must be equal, unless the scores beside them show that the choice was a tie."""

from collections.abc import Iterable

import numpy as np

from onnxproof.core.case import Array


def unexplained(actual: Array, desired: Array, scores: Iterable[tuple[Array, float]]) -> Array:
    """Where the two differ with no excuse. `scores` are the original's float outputs, each with its margin."""
    differing = np.asarray(actual != desired)
    for values, margin in scores:
        if differing.any() and values.shape[:-1] == desired.shape and values.ndim:
            differing &= ~_tied_choice(actual, desired, values, margin)
        elif differing.any() and values.shape == desired.shape and values.ndim:
            differing &= ~_tied_rank(actual, desired, values, margin)
    return differing


def _tied_choice(actual: Array, desired: Array, scores: Array, margin: float) -> Array:
    """As from argmax: both indices have the best score."""
    result = np.ones(desired.shape, bool)
    for indices in (actual.astype(np.int64), desired.astype(np.int64)):
        valid = (indices >= 0) & (indices < scores.shape[-1])
        chosen = np.take_along_axis(scores, np.where(valid, indices, 0)[..., None], axis=-1)[..., 0]
        result &= valid & (scores.max(axis=-1) - chosen <= margin)
    return result


def _tied_rank(actual: Array, desired: Array, scores: Array, margin: float) -> Array:
    """As from top-k: the scores are sorted, and the original has the same index at another place of equal score."""
    if not ((np.diff(scores, axis=-1) <= 0).all() or (np.diff(scores, axis=-1) >= 0).all()):
        return np.zeros(desired.shape, bool)
    result = np.zeros(desired.shape, bool)
    for place in map(tuple, np.argwhere(actual != desired)):
        equal_scores = abs(scores[place[:-1]] - scores[place]) <= margin
        result[place] = actual[place] in desired[place[:-1]][equal_scores]
    return result
