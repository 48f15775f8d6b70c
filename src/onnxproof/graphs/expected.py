"""What a graph is bound against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxproof.core.signature import Input
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.program import BoundGraph


@dataclass(frozen=True)
class Expected:
    """What can be fed to a graph, and what it must and may give. `synonyms` are other names for any of them."""

    inputs: Sequence[Input]
    outputs: Sequence[str]
    optional_outputs: Sequence[str] = ()
    cached: bool = False
    synonyms: Mapping[str, str] = field(default_factory=dict)
    sufficient_outputs: Sequence[str] = ()  # any one of them will do, from another exporter

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]


Binder = Callable[[GraphFile, Expected], BoundGraph]
