"""What an exporter's process hands back. Importing this loads neither a framework nor `onnx`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

TRANSPOSED = "_transposed"  # ends the name of a weight that the graph stores transposed


@dataclass(frozen=True)
class Traced:
    """The serialised graphs of one part, which from PyTorch are weightless, and the stacks that were repeated in them.

    Only the cached decoder of an encoder-decoder has several: for the first step, for later ones, and both merged.
    `loops` says, by axis, where the model's code loops over its size.
    """

    graphs: tuple[bytes, ...]
    repeated: tuple[str, ...] = ()
    note: str | None = None
    loops: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Gap:
    """The place in a file for one of the original's weights. `shape` is as it is written."""

    weight: str
    transposed: bool
    shape: tuple[int, ...]
    size: int

    def __len__(self) -> int:
        return self.size


Piece = bytes | Gap
