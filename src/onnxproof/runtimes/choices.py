"""How the user wants the graphs bound and run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RunOptions:
    """`names` maps a graph's tensor names to the original's: a mapping, or strings `ONNX_NAME=NAME`."""

    runtimes: Sequence[str] = ()
    provider: str | None = None
    device: str | None = None
    names: Mapping[str, str] | Sequence[str] = ()
