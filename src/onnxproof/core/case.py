"""One set of inputs, and whatever can run it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]


@dataclass(frozen=True)
class Case:
    """Named arrays. For generation they hold the whole sequence, and `steps` says how many tokens each call gets.

    Both sides are so fed the same tokens, whatever they would have chosen themselves.
    """

    name: str
    inputs: Mapping[str, Array]
    steps: tuple[int, ...] = ()
    real: bool = False  # made from real text, images or audio, not from noise
    fresh: bool = False  # must be computed anew, even where an earlier case had the same encoder input

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}

    def spans(self, tokens: str) -> list[slice]:
        """The part of the input `tokens` that each call gets."""
        steps = self.steps or (self.inputs[tokens].shape[-1],)
        return [slice(end - length, end) for length, end in zip(steps, accumulate(steps), strict=True)]


class Runner(Protocol):
    """An original, a graph, or a folder of graphs."""

    def run(self, case: Case) -> Iterator[Arrays]:
        """The outputs of each step."""
        ...
