"""From an original to a weightless graph: capture, translate, and repeat the layers that were left out."""

import json
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import torch

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.signature import Signature
from onnxproof.exporter.capture import capture
from onnxproof.exporter.patches import traceable
from onnxproof.exporter.repeat import Stack, repeat_stack
from onnxproof.exporter.request import Part, Request, Traced
from onnxproof.exporter.stacks import find_stacks, shortened
from onnxproof.exporter.translate import translate
from onnxproof.exporter.units import Unit, whole_model
from onnxproof.exporter.weightless import lay_out_weights
from onnxproof.exporter.weights import merge_tied
from onnxproof.sources.pytorch.original import TorchOriginal


def trace(original: TorchOriginal, request: Request, part: Part) -> Traced:
    stacks = [] if request.full_trace else list(find_stacks(original.module))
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
        raise RuntimeError(f"{first_line(_root_cause(error))}{_where(error)}") from error


def _trace(
    original: TorchOriginal, request: Request, part: Part, stacks: list[Stack], note: str | None = None
) -> Traced:
    root = original.module
    with shortened(root, stacks), traceable(root), torch.no_grad():
        captured = capture(root, _unit(original, request.signature, part))
    model = translate(captured, root, request.opset)
    repeated = [stack for stack in stacks if repeat_stack(model.graph, stack)]
    merge_tied(model.graph, root)
    lay_out_weights(model.graph)
    _stamp(model, request, captured.bounds)
    layers = tuple(f"{stack.path}: {stack.traced} of {stack.length} layers traced" for stack in repeated)
    return Traced(model.SerializeToString(), layers, note)


def _unit(original: Any, signature: Signature, part: Part) -> Unit:
    if part == "model" and not (signature.decoding and signature.decoding.cached):
        return whole_model(original, signature)
    from onnxproof.exporter import generation_units as units

    if part == "model":
        return units.decoder_with_cache(original, signature)
    return units.encoder(original, signature) if part == "encoder" else units.decoder_of_encoder(original, signature)


def _stamp(model: onnx.ModelProto, request: Request, bounds: list[int]) -> None:
    model.producer_name, model.producer_version = "onnxproof", version("onnxproof")
    # The oldest that the opset allows, for old runtimes; functions came with 8.
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), 8 * bool(model.functions)
    )
    signature = request.signature
    record = {
        names.DYNAMIC_AXES_KEY: json.dumps(list(signature.dynamic_axes)),
        names.TRACED_BOUNDS_KEY: json.dumps(bounds),
    }
    onnx.helper.set_model_props(model, record | ({names.TASK_KEY: signature.task} if signature.task else {}))


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _where(error: BaseException) -> str:
    """The last line of the model's own code on the way to the error."""
    frames = traceback.extract_tb(_root_cause(error).__traceback__)
    own = [
        frame for frame in frames if not {"torch", "onnxproof", "onnxscript", "sympy"} & set(Path(frame.filename).parts)
    ]
    return f" (at {Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
