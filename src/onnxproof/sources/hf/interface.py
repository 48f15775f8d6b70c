"""One set of inputs that a model may accept, with their axes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxproof.core.signature import Axis, Input

_USUAL_BATCH = 2


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Input, ...] = ()
    axes: Mapping[str, Axis] = field(default_factory=dict)

    def __add__(self, other: "Interface") -> "Interface":
        return Interface(self.inputs + other.inputs, {**self.axes, **other.axes})


def batch_axis(shapes: Mapping[str, int]) -> Axis:
    return Axis("batch", shapes.get("batch_size", _USUAL_BATCH))
