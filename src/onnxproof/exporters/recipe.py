"""A recipe, which decides the files of an export, and the traced graphs that an exporter's process makes of it.

Importing this loads neither a framework nor `onnx`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from onnxproof.core.options import DEFAULT_OPSET, Variant
from onnxproof.core.report import Fusion, Untested
from onnxproof.core.signature import Signature
from onnxproof.exporters.faults import Pin
from onnxproof.targets.table import OPTIMUM, Target

TracedPart = Literal["model", "encoder", "decoder", "language_model", "embedding", "image", "audio"]
TRANSPOSED = "_transposed"  # ends the name of a weight that the graph stores transposed


@dataclass(frozen=True)
class Tracing:
    """How a PyTorch model's code becomes a graph.

    It is traced at each of `sizes`, which name the axes that differ from the usual. With `branches`, both sides of its
    tests on values are traced. Python's `len` and `int` keep what is traced in the files `free_numbers`.
    The operators in `decomposed` are written with simpler ones. torch.jit.script compiles the module `compiled`.
    """

    tracer: Literal["export", "torchscript"] = "export"
    sizes: tuple[Mapping[str, int], ...] = ({},)
    branches: bool = False
    free_numbers: tuple[str, ...] = ()
    decomposed: tuple[str, ...] = ()
    compiled: str | None = None


@dataclass(frozen=True)
class Recipe:
    """The signature has the axes that stay dynamic, and says whether a decoder gets a KV cache.

    Without `full_trace`, layers that are alike are traced once and repeated. With `graph_cache`, the trace of an
    earlier export may be used. A quantised variant is plain in `search_round` 0.
    `notes` say why a remedy made this recipe differ from what was asked.
    """

    signature: Signature
    opset: int = DEFAULT_OPSET
    monolith: bool = False
    full_trace: bool = False
    graph_cache: bool = False
    target: Target = OPTIMUM
    fuse: bool = False
    variant: Variant = field(default_factory=Variant)
    search_round: int = 0
    tracing: Tracing = field(default_factory=Tracing)
    notes: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[TracedPart, ...]:
        """What must be traced. Each part can be traced beside the others."""
        decoding, media = self.signature.decoding, self.signature.media
        if media:
            return "language_model", media.kind, "embedding"
        return ("decoder", "encoder") if decoding and decoding.has_encoder and not self.monolith else ("model",)

    def can_branch_in(self, part: TracedPart) -> bool:
        """Whether several traces of it can be joined. A decoder is rewritten afterwards, as one straight graph."""
        return part == "encoder" or (part == "model" and not self.signature.decoding)


@dataclass(frozen=True)
class Traced:
    """The serialised graphs of one part, which from PyTorch are weightless, and the stacks that were repeated in them.

    Only the cached decoder of an encoder-decoder has several: for the first step, for later ones, and both merged.
    `pins` says, by axis, where the model's code ties them to the traced size.
    """

    graphs: tuple[bytes, ...]
    repeated: tuple[str, ...] = ()
    note: str | None = None
    pins: Mapping[str, Pin] = field(default_factory=dict)
    fusion: Fusion | None = None
    untested: tuple[Untested, ...] = ()


@dataclass(frozen=True)
class Gap:
    """The place in a file for a weight of the original's, or several that are joined. `shape` is as it is written."""

    weight: str
    transposed: bool
    shape: tuple[int, ...]
    size: int

    def __len__(self) -> int:
        return self.size


Piece = bytes | Gap
