"""What the parent asks of the exporter's processes, and what comes back. Importing this loads no framework."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from onnxproof.core.signature import Decoding, Signature
from onnxproof.exporters.traced import Piece, Traced

if TYPE_CHECKING:
    from onnxproof.core.case import Case
    from onnxproof.graphs.routes import Route
    from onnxproof.processes.spool import Spooled
    from onnxproof.sources.pytorch.original import TorchOriginal
    from onnxproof.sources.tensorflow.original import TensorFlowOriginal

Part = Literal["model", "encoder", "decoder"]


@dataclass(frozen=True)
class Request:
    signature: Signature
    opset: int
    monolith: bool
    full_trace: bool

    @property
    def parts(self) -> tuple[Part, ...]:
        """What must be traced. Each part can be traced beside the others."""
        decoding = self.signature.decoding
        return ("decoder", "encoder") if decoding and decoding.has_encoder and not self.monolith else ("model",)


def trace_part(original: "TorchOriginal", request: Request, part: Part) -> Traced:
    from onnxproof.exporters.torch.tracing import trace

    return trace(original.for_export(), request, part)


def write_part(original: "TorchOriginal", files: Mapping[str, Sequence[Piece]], folder: Path) -> None:
    from onnxproof.exporters.torch.weights import write_with_weights

    write_with_weights(original.for_export().module, files, folder)


def run_latest_capture(
    original: "TorchOriginal", route: "Route", decoding: Decoding | None, case: "Case", spool: Path
) -> "Spooled | None":
    """None unless this process traced the whole model as one graph."""
    if not hasattr(original, "for_export"):
        return None
    from onnxproof.exporters.torch.captured_runs import run_captured

    return run_captured(original.for_export().latest_capture, route, decoding, case, spool)


def prepare_tracer(original: "TorchOriginal", is_cached: Callable[[str], bool] | None) -> str | None:
    """Pay for the tracer's imports while the reference is still working out the signature. Returns the fingerprint."""
    from onnxproof.exporters.torch.fingerprint import fingerprint

    found = fingerprint(original.for_export().module) if is_cached else None
    if not (is_cached and found and is_cached(found)):
        import_module("onnxproof.exporters.torch.tracing")
    return found


def convert_part(original: "TensorFlowOriginal", request: Request, part: Part) -> Traced:
    from onnxproof.exporters.tensorflow.conversion import convert

    return convert(original, request)


def write_converted_part(original: "TensorFlowOriginal", traced: Traced, folder: Path) -> None:
    from onnxproof.exporters.tensorflow.conversion import write_model

    write_model(traced, folder)
