"""A recipe: all that decides the files of an export. Importing this loads no framework."""

from dataclasses import dataclass, field
from typing import Literal

from onnxproof.core.options import DEFAULT_OPSET
from onnxproof.core.precision import Variant
from onnxproof.core.signature import Signature
from onnxproof.targets.table import OPTIMUM
from onnxproof.targets.target import Target

TracedPart = Literal["model", "encoder", "decoder"]


@dataclass(frozen=True)
class Recipe:
    """The signature has the axes that stay dynamic, and says whether a decoder gets a KV cache.

    Without `full_trace`, layers that are alike are traced once and repeated. With `graph_cache`, the trace of an
    earlier export may be used. `notes` say why a remedy made this recipe differ from what was asked.
    """

    signature: Signature
    opset: int = DEFAULT_OPSET
    monolith: bool = False
    full_trace: bool = False
    graph_cache: bool = False
    target: Target = OPTIMUM
    variant: Variant = field(default_factory=Variant)
    notes: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[TracedPart, ...]:
        """What must be traced. Each part can be traced beside the others."""
        decoding = self.signature.decoding
        return ("decoder", "encoder") if decoding and decoding.has_encoder and not self.monolith else ("model",)
