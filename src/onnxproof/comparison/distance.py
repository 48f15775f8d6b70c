"""How far one output is from another, a block of rows at a time: as a number, and in the terms of the task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from onnxproof.core.case import Array

_BLOCK_ELEMENTS = 1 << 16
# Models write the lowest float where a score is masked out. Counted as a value, it would drown all others.
_AS_GOOD_AS_INFINITE = 1e30
# Others write a round number there, such as -1e4 or -1e9, or the lowest float16.
_MASKED_SCORES = np.array([-65504.0, *(-(10.0**power) for power in range(4, 30))], np.float32)
LEAST_IOU = 0.9
# Another choice is a near tie if the original gives it at least 0.6 times the probability of its own.
NEAR_TIE = 0.5
_MASKED = -1e4


@dataclass(frozen=True)
class Pair:
    """One step's output from both sides. `mask` spans the leading axes, and is false under padding."""

    actual: Array
    desired: Array
    mask: Array | None = None

    def blocks(self) -> Iterator[tuple[Array, Array]]:
        """Matrices of whole rows, without the padded positions."""
        if not self.desired.size:
            return
        width = self.desired.shape[-1] if self.desired.ndim else 1
        actual, desired = self.actual.reshape(-1, width), self.desired.reshape(-1, width)
        if self.mask is not None and self.mask.ndim == self.desired.ndim:
            rows = zip(actual, desired, self.mask.reshape(-1, width), strict=True)
            yield from ((ours[None, kept], theirs[None, kept]) for ours, theirs, kept in rows if kept.any())
            return
        count = max(_BLOCK_ELEMENTS // width, 1)
        kept = None
        if self.mask is not None and not self.mask.all():
            kept = np.repeat(self.mask.ravel(), len(desired) // self.mask.size)
        for start in range(0, len(desired), count):
            span = slice(start, start + count)
            chosen = slice(None) if kept is None else kept[span]
            if len(block := desired[span][chosen]):
                yield actual[span][chosen], block


@dataclass(frozen=True)
class Distance:
    """How far an output is from the desired one.

    `by_step` holds the RMS difference of each step's worst row, over `scale`, the whole desired output's RMS.
    `nan_share` of the desired elements are NaN, and count as 0 on both sides.
    """

    by_step: tuple[float, ...]
    scale: float
    max_abs_difference: float
    nan_share: float
    actual_not_finite: bool

    @property
    def error(self) -> float:
        return max(self.by_step, default=0.0)


def distance(pairs: Sequence[Pair]) -> Distance:
    worst_rows, squares, count, largest = [], 0.0, 0, 0.0
    nans, actual_not_finite = 0, False
    for pair in pairs:
        worst = 0.0
        for actual_block, desired_block in pair.blocks():
            actual, desired = np.asarray(actual_block), np.asarray(desired_block)
            if not _safe_in_float32(actual, desired):
                actual, desired = actual.astype(np.float64), desired.astype(np.float64)
                if not _all_ordinary(actual, desired):
                    nans += int(np.isnan(desired).sum())
                    actual_not_finite |= bool((~np.isfinite(actual) & (abs(desired) < _AS_GOOD_AS_INFINITE)).any())
                    actual, desired = _without_agreeing_infinities(actual, desired)
                if desired.min() <= _MASKED_SCORES.max():
                    masked = _same_masked_score(actual, desired)
                    actual[masked] = desired[masked] = 0.0
            difference = actual - desired
            worst = max(worst, float(np.einsum("ij,ij->i", difference, difference).max()) / desired.shape[1])
            largest = max(largest, float(difference.max()), -float(difference.min()))
            squares += float(np.einsum("ij,ij->", desired, desired))
            count += desired.size
        worst_rows.append(worst**0.5)
    scale = (squares / count) ** 0.5 if count else 0.0
    if scale:
        by_step = tuple(worst / scale for worst in worst_rows)
    else:
        by_step = tuple(np.inf if worst else 0.0 for worst in worst_rows)
    return Distance(by_step, scale, largest, nans / max(count, 1), actual_not_finite)


@dataclass(frozen=True)
class Excess:
    """The element that is furthest beyond, or closest to, `atol + rtol * |desired|`."""

    difference: float
    allowed: float
    first_step_beyond: int | None


def worst_excess(pairs: Sequence[Pair], atol: float, rtol: float) -> Excess:
    worst, first = (-np.inf, 0.0, float(atol)), None
    for step, pair in enumerate(pairs):
        for blocks in pair.blocks():
            actual, desired = _without_agreeing_infinities(*(block.astype(np.float64) for block in blocks))
            difference = abs(actual - desired)
            # An infinite tolerance must not become NaN, by a product with 0 or a difference from infinity.
            allowed = atol + np.multiply(rtol, abs(desired), out=np.zeros(desired.shape), where=desired != 0)
            excess = np.subtract(difference, allowed, out=np.full(desired.shape, -np.inf), where=allowed < np.inf)
            index = np.unravel_index(np.argmax(np.where(excess == excess.max(), difference, -1.0)), excess.shape)
            worst = max(worst, (float(excess[index]), float(difference[index]), float(allowed[index])))
        if first is None and not worst[0] <= 0:
            first = step
    return Excess(worst[1], worst[2], first)


def unequal_share(pairs: Sequence[Pair]) -> float:
    """The share of an integer or boolean output's elements that differ."""
    sums = sums_of_labels(pairs)
    return sums.differing / max(sums.choices, 1)


def _same_masked_score(actual: Array, desired: Array) -> Array:
    """Where both hold the same masked-out score. Compared in float32, so that a float64 run agrees too."""
    rounded = desired.astype(np.float32)
    return np.asarray(np.isin(rounded, _MASKED_SCORES) & (actual.astype(np.float32) == rounded))


def _safe_in_float32(actual: Array, desired: Array) -> bool:
    """Whether no square can overflow or vanish in float32, which takes a third of the time of float64."""
    if desired.size < _BLOCK_ELEMENTS // 4 or actual.dtype != np.float32 or desired.dtype != np.float32:
        return False
    return all(1e-3 < np.maximum(block.max(), -block.min()) < 1e4 for block in (actual, desired))


def _all_ordinary(*blocks: Array) -> bool:
    return all(block.min() > -_AS_GOOD_AS_INFINITE and block.max() < _AS_GOOD_AS_INFINITE for block in blocks)


def _without_agreeing_infinities(actual: Array, desired: Array) -> tuple[Array, Array]:
    """Where both are beyond all bounds on the same side, or the original is NaN, both become 0.

    Any other such element becomes an infinite difference, so that no NaN reaches a comparison.
    """
    odd = ~(abs(actual) < _AS_GOOD_AS_INFINITE) | ~(abs(desired) < _AS_GOOD_AS_INFINITE)
    least, most = np.minimum(actual, desired), np.maximum(actual, desired)
    alike = (least >= _AS_GOOD_AS_INFINITE) | (most <= -_AS_GOOD_AS_INFINITE)
    return np.where(odd, np.where(alike | np.isnan(desired), 0.0, np.inf), actual), np.where(odd, 0.0, desired)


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
    """How many boxes have a partner. Nearly all keep their place in the order, and only the others need a search."""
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


@dataclass(frozen=True)
class Sums:
    """Sums over rows, from which top-1 agreement, KL divergence, cosine and relative error follow.

    `rows` counts all rows; `choices`, `distributions` and `vectors` those that each metric applies to.
    """

    rows: int = 0
    choices: int = 0
    differing: int = 0
    near_ties: int = 0
    distributions: int = 0
    kl: float = 0.0
    vectors: int = 0
    cosine: float = 0.0
    squared_error: float = 0.0
    squared_size: float = 0.0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def error(self) -> float:
        """The RMS difference over the original's RMS. It sees a wrong scale, which top-1 and cosine do not."""
        if not self.squared_size:
            return float("inf") if self.squared_error else 0.0
        return float((self.squared_error / self.squared_size) ** 0.5)

    def metrics(self) -> dict[str, float]:
        found = {}
        if self.choices:
            found["top1"] = 1 - self.differing / self.choices
        if self.distributions:
            found["kl"] = self.kl / self.distributions
        if self.vectors:
            found["cosine"] = self.cosine / self.vectors
        return found


def sums_of(pairs: Sequence[Pair], *, are_scores: bool) -> Sums:
    """The sums of a float output. Rows of scores go through a softmax; other rows of several elements are vectors."""
    total = Sums()
    for blocks in (block for pair in pairs for block in pair.blocks()):
        actual, desired = (np.nan_to_num(block.astype(np.float64), posinf=1e30, neginf=-1e30) for block in blocks)
        rows, width = desired.shape
        if are_scores and width > 1:
            choices = top_choices([Pair(actual, desired)], NEAR_TIE)
            differing, ties = int(choices["choices_differing"]), int(choices["near_ties"])
            total += Sums(0, rows, differing, ties, rows, _kl(actual, desired))
        masked = (actual <= _MASKED) & (desired <= (_MASKED if are_scores else -1e30))
        actual[masked] = desired[masked] = 0.0
        if not are_scores and width > 1:
            total += Sums(vectors=rows, cosine=float(row_cosines(actual, desired).sum()))
        error, size = (float(np.square(each).sum()) for each in (actual - desired, desired))
        total += Sums(rows, squared_error=error, squared_size=size)
    return total


def sums_of_labels(pairs: Sequence[Pair]) -> Sums:
    """The sums of an integer or boolean output, each of whose elements is a choice."""
    unequal = [actual != desired for pair in pairs for actual, desired in pair.blocks()]
    count = sum(each.size for each in unequal)
    return Sums(count, count, sum(int(each.sum()) for each in unequal))


def _kl(actual: Array, desired: Array) -> float:
    ours, theirs = _log_softmax(actual), _log_softmax(desired)
    return max(float((np.exp(theirs) * (theirs - ours)).sum()), 0.0)


def _log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def unexplained(actual: Array, desired: Array, scores: Iterable[tuple[Array, float]], *, alone: bool = True) -> Array:
    """Where integer outputs differ, other than by a tie in the `scores`: float outputs, each with its margin.

    Ranks may change places only if these are `alone` beside their scores. Any other output would have to follow them.
    """
    differing = np.asarray(actual != desired)
    for values, margin in scores:
        if differing.any() and values.shape[:-1] == desired.shape and values.ndim:
            differing &= ~_tied_choice(actual, desired, values, margin)
        elif alone and differing.any() and values.shape == desired.shape and values.ndim:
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
    result = np.zeros(desired.shape, bool)
    if not ((np.diff(scores, axis=-1) <= 0).all() or (np.diff(scores, axis=-1) >= 0).all()):
        return result
    for place in map(tuple, np.argwhere(actual != desired)):
        equal_scores = abs(scores[place[:-1]] - scores[place]) <= margin
        ours, theirs = (np.sum(each[place[:-1]][equal_scores] == actual[place]) for each in (actual, desired))
        result[place] = ours <= theirs
    return result
