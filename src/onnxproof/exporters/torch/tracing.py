"""From an original to a weightless graph: capture, translate, and repeat the layers that were left out."""

import traceback
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_names import PAST
from onnxproof.core.signature import Signature
from onnxproof.exporters.request import Part, Request
from onnxproof.exporters.stamp import stamp
from onnxproof.exporters.torch.capture import capture
from onnxproof.exporters.torch.decoder_forms import first_step, later_steps, merged
from onnxproof.exporters.torch.patches import traceable
from onnxproof.exporters.torch.recurrences import has_scans
from onnxproof.exporters.torch.repeat import Stack, repeat_stack
from onnxproof.exporters.torch.stacks import find_stacks, shortened
from onnxproof.exporters.torch.tied_weights import merge_tied
from onnxproof.exporters.torch.translate import translate
from onnxproof.exporters.torch.units import Unit, whole_model
from onnxproof.exporters.torch.weightless import lay_out_weights
from onnxproof.exporters.traced import Traced
from onnxproof.sources.pytorch.original import TorchOriginal


def trace(original: TorchOriginal, request: Request, part: Part) -> Traced:
    stacks = [] if request.full_trace or has_scans(original.module) else list(find_stacks(original.module))
    note = None
    if stacks:
        try:
            return _trace(original, request, part, stacks)
        except (OnnxproofError, MemoryError):
            raise
        except Exception as error:
            note = f"All layers were traced, since they could not be repeated: {first_line(_root_cause(error), 160)}"
    try:
        return _trace(original, request, part, [], note)
    except (OnnxproofError, MemoryError):
        raise
    except Exception as error:
        raise RuntimeError(f"{first_line(_root_cause(error)).rstrip('.:')}{_where(error)}. {_why(error)}") from error


def _trace(
    original: TorchOriginal, request: Request, part: Part, stacks: list[Stack], note: str | None = None
) -> Traced:
    root = original.module
    with shortened(root, stacks), traceable(root), torch.no_grad():
        captured = capture(root, _unit(original, request.signature, part))
    original.latest_capture = captured if part == "model" and not stacks else None
    model = translate(captured, root, request.opset)
    repeated = [stack for stack in stacks if repeat_stack(model.graph, stack)]
    merge_tied(model.graph, root)
    lay_out_weights(model.graph)
    stamp(model, request.signature, captured.bounds)
    layers = tuple(f"{stack.path}: {stack.traced} of {stack.length} layers traced" for stack in repeated)
    forms = [model]
    if part == "decoder" and any(value.name.startswith(PAST) for value in model.graph.input):
        first, later = first_step(model), later_steps(model)
        forms = [first, later, merged(model, first, later)]
    return Traced(tuple(form.SerializeToString() for form in forms), layers, note, captured.loops)


def _unit(original: Any, signature: Signature, part: Part) -> Unit:
    if part == "model" and not (signature.decoding and signature.decoding.cached):
        return whole_model(original, signature)
    from onnxproof.exporters.torch import generation_units as units

    if part == "model":
        return units.decoder_with_cache(original, signature)
    return units.encoder(original, signature) if part == "encoder" else units.decoder_of_encoder(original, signature)


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _why(error: BaseException) -> str:
    if isinstance(error, torch.onnx.OnnxExporterError):
        return "PyTorch cannot translate that to ONNX; another --opset or release of it may"
    return "Its code may branch on data, which torch.export cannot follow"


def _where(error: BaseException) -> str:
    """The last line of the model's own code on the way to the error."""
    frames = traceback.extract_tb(_root_cause(error).__traceback__)
    own = [
        frame for frame in frames if not {"torch", "onnxproof", "onnxscript", "sympy"} & set(Path(frame.filename).parts)
    ]
    return f" (at {Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
