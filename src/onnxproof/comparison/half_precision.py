"""NumPy emulates float16 arithmetic, slowly. float32 can clear most elements first without changing the verdict."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxproof.comparison.blocks import Block, PairedBlocks

# Several times what float16 can lose in rounding the difference and the limit, in normal and subnormal numbers.
RELATIVE_MARGIN = 2.0**-8
ABSOLUTE_MARGIN = 2.0**-23


def doubtful_elements(blocks: PairedBlocks, rtol: float, atol: float) -> Iterator[Block]:
    """Of float16 blocks, the elements that are neither equal nor clearly within tolerance."""
    rtol, atol = (float(np.float16(0) + tolerance) for tolerance in (rtol, atol))  # as NumPy will round them
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        rtol = atol = 0.0  # the margins do not hold for these, so only equal elements are cleared
    safe_rtol, safe_atol = rtol * (1 - RELATIVE_MARGIN), atol * (1 - RELATIVE_MARGIN) - ABSOLUTE_MARGIN
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)

    def widen(halves: NDArray[Any]) -> NDArray[np.float32]:
        return every_half.take(halves.view(np.uint16), mode="wrap")  # quicker than NumPy's cast

    for positions, actual, desired in blocks:
        wide = widen(desired)
        difference = np.abs(widen(actual) - wide)
        clear = (difference < safe_atol + safe_rtol * np.abs(wide)) | (difference == 0)
        if not clear.all():
            doubtful = np.flatnonzero(~clear)
            yield positions[0] + doubtful, actual[doubtful], desired[doubtful]
