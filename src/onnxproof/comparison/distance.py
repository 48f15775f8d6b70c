"""How far one output is from another, measured a block of rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxproof.core.case import Array

_BLOCK_ELEMENTS = 1 << 16
# Models write the lowest float where a score is masked out. Counted as a value, it would drown all others.
_AS_GOOD_AS_INFINITE = 1e30
# Others write a round number there, such as -1e4 or -1e9, or the lowest float16.
_MASKED_SCORES = np.array([-65504.0, *(-(10.0**power) for power in range(4, 30))], np.float32)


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
    """

    by_step: tuple[float, ...]
    scale: float
    max_abs_difference: float
    desired_has_nan: bool
    actual_not_finite: bool

    @property
    def error(self) -> float:
        return max(self.by_step, default=0.0)


def distance(pairs: Sequence[Pair]) -> Distance:
    worst_rows, squares, count, largest = [], 0.0, 0, 0.0
    desired_has_nan = actual_not_finite = False
    for pair in pairs:
        worst = 0.0
        for actual_block, desired_block in pair.blocks():
            actual, desired = np.asarray(actual_block), np.asarray(desired_block)
            if not _safe_in_float32(actual, desired):
                actual, desired = actual.astype(np.float64), desired.astype(np.float64)
                if not _all_ordinary(actual, desired):
                    desired_has_nan |= bool(np.isnan(desired).any())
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
    return Distance(by_step, scale, largest, desired_has_nan, actual_not_finite)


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
    alike = (np.minimum(actual, desired) >= _AS_GOOD_AS_INFINITE) | (
        np.maximum(actual, desired) <= -_AS_GOOD_AS_INFINITE
    )
    return np.where(odd, np.where(alike | np.isnan(desired), 0.0, np.inf), actual), np.where(odd, 0.0, desired)
