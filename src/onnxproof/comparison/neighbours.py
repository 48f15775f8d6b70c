"""Whether samples keep their nearest neighbours, which is what a search over their embeddings depends on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxproof.comparison.distance import Pair
from onnxproof.core.case import Array

_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 1000
_MOST_NEAREST = 5
_ROUNDING = 1e-6  # of a cosine


class Overlap(NamedTuple):
    samples: int
    nearest: int
    share: float


def pooled(pair: Pair) -> Pair | None:
    """One vector for each sample: its own, or the mean of its tokens without the padding. None for other shapes."""
    if pair.desired.ndim not in (2, 3) or not pair.desired.size or pair.desired.shape[-1] == 1:
        return None
    if pair.desired.ndim == 2:
        return Pair(np.array(pair.actual), np.array(pair.desired))
    kept = pair.mask[..., None] if pair.mask is not None and pair.mask.ndim == 2 else np.True_
    # A sum points the same way as the mean.
    ours, theirs = (np.where(kept, each, 0).sum(axis=1, dtype=np.float64) for each in (pair.actual, pair.desired))
    return Pair(np.asarray(ours), np.asarray(theirs))


def neighbour_overlap(vectors: Sequence[Pair]) -> Overlap | None:
    """The share of each sample's nearest others, by cosine, that both sides find. None for too few distinct samples."""
    if len({each.desired.shape[1] for each in vectors}) != 1:
        return None
    ours, theirs = _cosines([each.actual for each in vectors]), _cosines([each.desired for each in vectors])
    # Copies of a sample would find each other whatever the graph did.
    distinct = np.flatnonzero(~np.tril(theirs > 1 - _ROUNDING, -1).any(axis=1))
    if len(distinct) < _FEWEST_SAMPLES:
        return None
    ours, theirs = (each[np.ix_(distinct, distinct)] for each in (ours, theirs))
    for each in (ours, theirs):
        np.fill_diagonal(each, -np.inf)
    nearest = min(_MOST_NEAREST, len(distinct) // 3)
    found = np.argsort(-ours, axis=1, kind="stable")[:, :nearest]
    kept = np.take_along_axis(theirs, found, axis=1) >= np.sort(theirs, axis=1)[:, [-nearest]] - _ROUNDING
    return Overlap(len(distinct), nearest, float(kept.mean()))


def _cosines(blocks: Sequence[Array]) -> Array:
    rows = np.nan_to_num(np.concatenate(blocks)[:_MOST_SAMPLES].astype(np.float64), posinf=1e30, neginf=-1e30)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    units = rows / np.where(lengths > 0, lengths, 1)
    return np.asarray(units @ units.T)
