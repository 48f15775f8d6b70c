"""Rounds a matrix to codes: each value to the nearest, or calibrated so that the errors cancel on real activations."""

from dataclasses import dataclass

import numpy as np

from onnxproof.core.case import Array

_DAMPING = 0.05  # of the mean variance: a few thousand tokens leave many directions unseen
_MOST_SHIFT = 2  # steps: a channel that calibration hardly used may matter for other inputs
_PANEL = 64
_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Grid:
    """Codes of `bits`, with a scale for each `block` of a row, or for the whole row if that is 0.

    An `asymmetric` grid also has a zero point there. Any other has its zero at the middle code.
    """

    bits: int
    block: int = 0
    asymmetric: bool = False

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def stored_bits(self) -> float:
        """For each value, with its share of the scales."""
        return (self.bits if self.bits == 4 else 8) + (
            (32 + self.asymmetric * self.bits) / self.block if self.block else 0
        )


@dataclass(frozen=True)
class Rounded:
    """Unsigned codes, padded to whole blocks, and each block's scale and zero point."""

    codes: Array
    scales: Array
    zero_points: Array


def rounded(matrix: Array, grid: Grid, activations: Array | None = None) -> Rounded:
    """`activations` are rows that the matrix is multiplied with."""
    feedback = None if activations is None else _feedback(activations)
    count = max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1) * (1 if feedback is None else 4)
    parts = [_rounded_rows(matrix[start : start + count], grid, feedback) for start in range(0, len(matrix), count)]
    return Rounded(*map(np.concatenate, zip(*parts, strict=True)))


def _rounded_rows(matrix: Array, grid: Grid, feedback: tuple[Array, Array] | None) -> tuple[Array, Array, Array]:
    rows, width = matrix.shape
    block, top = grid.block or width, (1 << grid.bits) - 1
    padded = np.zeros((rows, -(-width // block) * block), np.float32)
    padded[:, :width] = matrix
    blocks = padded.reshape(rows, -1, block)
    low, high = np.minimum(blocks.min(2), 0), np.maximum(blocks.max(2), 0)
    scales = (high - low) / top if grid.asymmetric else np.maximum(high, -low) / (grid.middle - 1)
    scales[scales < np.finfo(np.float32).tiny] = 1
    zeros = np.rint(-low / scales) if grid.asymmetric else np.full_like(scales, grid.middle)
    least = 0 if grid.asymmetric else 1
    codes = np.clip(np.rint(blocks / scales[..., None]) + zeros[..., None], least, top).reshape(rows, -1)
    if feedback:
        order, gains = feedback
        limits = np.stack([scales.T, least - zeros.T, top - zeros.T])
        signed = _with_feedback(padded.T[order], gains, limits, order // block)
        codes[:, order] = signed.T + zeros[:, order // block]
    return codes.astype(np.uint8), scales, zeros.astype(np.uint8)


def _feedback(activations: Array) -> tuple[Array, Array] | None:
    """The columns, most active first, and how much of each earlier one's error a column takes on.

    This is GPTQ in its LDL form, which needs one factorisation and no inverse.
    """
    moments = (activations.T @ activations).astype(np.float64)
    variances = np.diag(moments).copy()
    if not 0 < variances.mean() < np.inf:
        return None
    # A few channels can be thousands of times as large as the rest, so the damping follows the typical one.
    moments += np.diag(_DAMPING * (variances + max(np.median(variances), 1e-4 * variances.mean())))
    least_first = np.argsort(variances, kind="stable")
    factor = np.linalg.cholesky(moments[np.ix_(least_first, least_first)])
    return least_first[::-1], np.ascontiguousarray((factor / np.diag(factor))[::-1, ::-1].T, np.float32)


def _with_feedback(columns: Array, gains: Array, limits: Array, blocks: Array) -> Array:
    """The signed codes of each column. `limits` holds each block's scales, least codes and largest codes."""
    errors, codes = np.zeros_like(columns), np.empty_like(columns)
    for start in range(0, len(columns), _PANEL):
        stop = min(start + _PANEL, len(columns))
        aims = columns[start:stop] + gains[start:stop, :start] @ errors[:start]
        for index in range(start, stop):
            scale, least, most = limits[:, blocks[index]]
            aim = aims[index - start] + gains[index, start:index] @ errors[start:index]
            own = columns[index] / scale
            steps = np.minimum(np.maximum(aim / scale, own - _MOST_SHIFT), own + _MOST_SHIFT)
            codes[index] = np.minimum(np.maximum(np.rint(steps), least), most)
            errors[index] = columns[index] - codes[index] * scale
    return codes


def packed(codes: Array, bits: int) -> Array:
    """Two codes of 4 bits to a byte, along the last axis."""
    if bits != 4:
        return codes
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    pairs: Array = even[..., ::2] | even[..., 1::2] << 4
    return pairs
