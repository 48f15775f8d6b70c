"""A weight of an original, in a form that a graph may hold it in."""

from dataclasses import dataclass

import numpy as np

from onnxproof.core.case import Array


@dataclass(frozen=True)
class Weight:
    """The tensor `key`, perhaps with the batch norm `folded_with` worked into it."""

    key: str
    values: Array
    folded_with: str | None = None
    aliases: tuple[str, ...] = ()  # of an ONNX original, whose nodes may be named better than its weights


@dataclass(frozen=True)
class BatchNorm:
    name: str
    gain: Array | int
    shift: Array | int
    mean: Array
    variance: Array
    epsilon: float

    def folded_into(self, key: str, weight: Array, bias_key: str, bias: Array | int) -> tuple[Weight, Weight]:
        """A layer's weight and bias, as they are once they also do the norm's work."""
        factors = self.gain / np.sqrt(self.variance.astype(np.float64) + self.epsilon)
        scaled = weight * factors.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
        shifted = ((bias - self.mean) * factors + self.shift).astype(np.float32)
        return Weight(key, scaled, self.name), Weight(bias_key, shifted, self.name)
