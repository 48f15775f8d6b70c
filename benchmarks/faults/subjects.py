"""What the benchmark judges: a correct export, or a fault planted in a copy of one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from .graph import Graph
from .witness import Witness

Symptom = Literal["values", "not_finite", "shape", "outputs", "error"]


class Kind(StrEnum):
    SHAPE = "Shape baked in"
    ONE_CASE = "One size, row or token id"
    THRESHOLD = "Threshold or window"
    MASK = "Padding, mask and positions"
    CACHE = "Cache step"
    EXCHANGE = "Exchanged or ignored tensors"
    MISSING = "Pooling, normalisation or head"
    WEIGHTS = "Wrong weights"
    SUBTLE = "Subtle arithmetic"
    PRECISION = "fp16 and int8"
    RANDOM = "Training mode and randomness"
    OPTIMISER = "Runtime optimisation"
    INTERFACE = "Interface"
    FILE = "Damaged file or external data"


@dataclass(frozen=True)
class Export:
    """A correct export. `options` go to `verify`."""

    exporter: str
    model: str
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.model}_by_{self.exporter}"


@dataclass(frozen=True)
class Threshold:
    """The graph is right up to this size of the axis, and wrong at the next."""

    axis: str
    last_good: int


@dataclass(frozen=True)
class Fault:
    """`plant` damages `file` in a copy of onnxproof's export of `model`.

    The damage must show as `symptom` on `witness`, and not at all on `hidden_on`. A `threshold` stands for both.
    `module` is set where the fault lies in one module. `options` go to `verify`.
    """

    name: str
    plant: Callable[[Path], None]
    model: str
    kind: Kind
    file: str = "model.onnx"
    module: str | None = None
    symptom: Symptom = "values"
    witness: Witness = field(default_factory=Witness)
    hidden_on: Witness | None = None
    threshold: Threshold | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def clean(self) -> Export:
        return Export("onnxproof", self.model)


Subject = Export | Fault


def file_fault(model: str, kind: Kind, **details: Any) -> Callable[[Callable[[Path], None]], Fault]:
    """Makes a Fault of a function that damages a file."""
    return lambda plant: Fault(plant.__name__, plant, model, kind, **details)


def fault(model: str, kind: Kind, **details: Any) -> Callable[[Callable[[Graph], None]], Fault]:
    """Makes a Fault of a function that edits a graph."""

    def define(edit: Callable[[Graph], None]) -> Fault:
        def plant(path: Path) -> None:
            graph = Graph(path)
            edit(graph)
            graph.save()

        return Fault(edit.__name__, plant, model, kind, **details)

    return define
