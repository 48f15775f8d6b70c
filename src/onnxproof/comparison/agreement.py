"""Agreement in the terms of the task: the same labels, tokens or boxes, embeddings that point the same way."""

from collections.abc import Sequence

import numpy as np

from onnxproof.comparison.distance import Pair
from onnxproof.core.case import Array

LEAST_IOU = 0.9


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
    cosines = [row_cosines(*block) for pair in pairs for block in pair.blocks()]
    return {"least_cosine": float(min(each.min() for each in cosines))} if cosines else {}


def matched_boxes(boxes: Pair, scores: Pair) -> dict[str, float]:
    """The original's boxes that have a partner of their own, in any order: the same label, and nearly the same place.

    Boxes are centre, width and height, with the axes image and query.
    """
    shape = boxes.desired.shape
    alike = scores.actual.shape == scores.desired.shape and scores.desired.shape[:-1] == shape[:-1]
    if len(shape) != 3 or shape[-1] != 4 or not alike or not scores.desired.size:
        return {}
    labels = (scores.actual.argmax(axis=-1), scores.desired.argmax(axis=-1))
    matched = sum(map(_matches, boxes.actual, boxes.desired, *labels))
    return {"boxes": shape[0] * shape[1], "boxes_matched": matched}


def _matches(ours: Array, theirs: Array, our_labels: Array, their_labels: Array) -> int:
    """Nearly all boxes keep their place in the order, and only the others need a search."""
    taken = (our_labels == their_labels) & (_iou(ours, theirs) >= LEAST_IOU)
    for index in np.flatnonzero(~taken):
        overlaps = np.where(~taken & (our_labels == their_labels[index]), _iou(ours, theirs[index]), 0)
        taken[overlaps.argmax()] |= overlaps.max() >= LEAST_IOU
    return int(taken.sum())


def _iou(ours: Array, theirs: Array) -> Array:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    with np.errstate(all="ignore"):
        starts = np.maximum(ours[..., :2] - ours[..., 2:] / 2, theirs[..., :2] - theirs[..., 2:] / 2)
        ends = np.minimum(ours[..., :2] + ours[..., 2:] / 2, theirs[..., :2] + theirs[..., 2:] / 2)
        shared = np.maximum(ends - starts, 0).prod(axis=-1)
        ratio = shared / (ours[..., 2:].prod(axis=-1) + theirs[..., 2:].prod(axis=-1) - shared)
    return np.where((ours == theirs).all(axis=-1), 1.0, np.nan_to_num(ratio))


def row_cosines(actual: Array, desired: Array) -> Array:
    ours, theirs = (np.nan_to_num(block.astype(np.float64), posinf=1e30, neginf=-1e30) for block in (actual, desired))
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    both_zero = (ours == theirs).all(axis=1).astype(np.float64)
    return np.asarray(np.divide(np.einsum("ij,ij->i", ours, theirs), lengths, out=both_zero, where=lengths > 0))
