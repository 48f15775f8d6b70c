"""Sums, over any number of rows, from which top-1 agreement, KL divergence, cosine and relative error follow."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from onnxproof.comparison.agreement import row_cosines, top_choices
from onnxproof.comparison.distance import Pair
from onnxproof.core.case import Array

# Another choice is a near tie if the original gives it at least 0.6 times the probability of its own.
NEAR_TIE = 0.5
_MASKED = -1e4


@dataclass(frozen=True)
class Sums:
    """`rows` counts all rows; `choices`, `distributions` and `vectors` those that each metric applies to."""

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
    """Rows of scores go through a softmax. Other rows are vectors, unless they have one element."""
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
    """Each element of an integer or boolean output is a choice."""
    unequal = [actual != desired for pair in pairs for actual, desired in pair.blocks()]
    count = sum(each.size for each in unequal)
    return Sums(count, count, sum(int(each.sum()) for each in unequal))


def _kl(actual: Array, desired: Array) -> float:
    ours, theirs = _log_softmax(actual), _log_softmax(desired)
    return max(float((np.exp(theirs) * (theirs - ours)).sum()), 0.0)


def _log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
