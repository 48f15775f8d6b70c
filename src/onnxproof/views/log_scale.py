"""Places numbers on a chart's logarithmic axis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_MOST_TICKS = 6
_MARGIN = 5  # percent at each end, which sets zero and infinity apart from the numbers


@dataclass(frozen=True)
class LogScale:
    """From 10**`low` to 10**`high`."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Iterable[float | None]) -> Self:
        powers = [math.log10(value) for value in values if value and 0 < value < math.inf] or [0]
        low = math.floor(min(powers))
        return cls(low, max(math.ceil(max(powers)), low + 1))

    def percent(self, value: float) -> float:
        """Zero is at 0, and what is not finite at 100."""
        if not 0 < value < math.inf:
            return 0 if value <= 0 else 100
        return self._percent_of_power(math.log10(value))

    def ticks(self) -> dict[int, float]:
        """Powers of ten and their places. The power 0 is among them wherever it is in range."""
        step = math.ceil((self.high - self.low + 1) / _MOST_TICKS)
        return {power: self._percent_of_power(power) for power in range(self.low, self.high + 1) if power % step == 0}

    def _percent_of_power(self, power: float) -> float:
        return round(_MARGIN + (100 - 2 * _MARGIN) * (power - self.low) / (self.high - self.low), 2)
