"""A weight of an original, in a form that a graph may hold it in."""

from dataclasses import dataclass

from onnxproof.core.case import Array


@dataclass(frozen=True)
class Weight:
    """The tensor `key`, perhaps with the batch norm `folded_with` worked into it."""

    key: str
    values: Array
    folded_with: str | None = None
    aliases: tuple[str, ...] = ()  # of an ONNX original, whose nodes may be named better than its weights
