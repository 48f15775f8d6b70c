"""From an original to a weightless graph: capture, translate, and repeat the layers that were left out."""

import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch

from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_names import PAST
from onnxproof.core.graph_walk import all_nodes
from onnxproof.core.signature import Signature
from onnxproof.exporters.exporter import stamp
from onnxproof.exporters.recipe import Recipe, Traced, TracedPart
from onnxproof.exporters.torch.capture import Captured, Unit, capture, whole_model
from onnxproof.exporters.torch.decoder_forms import decoder_forms
from onnxproof.exporters.torch.editing import lay_out_weights, merge_tied
from onnxproof.exporters.torch.fusion.logits import keep_asked_logits
from onnxproof.exporters.torch.fusion.projections import pack_projections
from onnxproof.exporters.torch.grouped_products import spell_out_grouped_products
from onnxproof.exporters.torch.patches.table import traceable
from onnxproof.exporters.torch.stacks import Stack, find_stacks, repeat_stack, shortened
from onnxproof.exporters.torch.states.nodes import write_recurrences
from onnxproof.exporters.torch.translate import translate
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Stepper
from onnxproof.processes.spool import Spooled
from onnxproof.sources.pytorch.original import TorchOriginal, as_tensors

if TYPE_CHECKING:
    from onnxproof.exporters.torch.fusion.decoder import DecoderFusion


def trace(original: TorchOriginal, recipe: Recipe, part: TracedPart) -> Traced:
    """One part of the original as weightless graphs. Where its layers cannot be repeated, all of them are traced."""
    stacks = [] if recipe.full_trace else list(find_stacks(original.module))
    note = None
    if stacks:
        try:
            return _trace(original, recipe, part, stacks)
        except (OnnxproofError, MemoryError):
            raise
        except Exception as error:
            note = f"All layers were traced, since they could not be repeated: {first_line(_root_cause(error), 160)}"
    try:
        return replace(_trace(original, recipe, part, []), note=note)
    except (OnnxproofError, MemoryError):
        raise
    except Exception as error:
        raise RuntimeError(f"{first_line(_root_cause(error)).rstrip('.:')}{_where(error)}. {_why(error)}") from error


def _trace(original: TorchOriginal, recipe: Recipe, part: TracedPart, stacks: list[Stack]) -> Traced:
    root = original.module
    fusion = _fusion(recipe) if part == recipe.parts[0] else None
    captured = capture_part(original, recipe, part, stacks, fusion)
    model = translate(captured, root, recipe.opset, fusion.rewrite if fusion else None)
    repeated = [stack for stack in stacks if repeat_stack(model.graph, stack)]
    write_recurrences(model, fused=recipe.fuse)
    merge_tied(model.graph, root)
    spell_out_grouped_products(model.graph)
    if fusion and recipe.target.logits != "all":
        keep_asked_logits(model.graph, by_default=recipe.target.logits == "last")
    lay_out_weights(model.graph)
    if fusion:
        pack_projections(model.graph)
    has_past = any(str(value.name).startswith(PAST) for value in model.graph.inputs)
    forms = decoder_forms(model) if part == "decoder" and has_past else [model]
    graphs = tuple(_serialised(form, recipe.signature, captured.bounds) for form in forms)
    layers = tuple(f"{stack.path}: {stack.traced} of {stack.length} layers traced" for stack in repeated)
    return Traced(graphs, layers, loops=captured.loops, fusion=fusion.record(model.graph) if fusion else None)


def _fusion(recipe: Recipe) -> "DecoderFusion | None":
    if not recipe.fuse:
        return None
    from onnxproof.exporters.torch.fusion.decoder import DecoderFusion  # which imports transformers

    return DecoderFusion(recipe)


def _serialised(model: ir.Model, signature: Signature, bounds: list[int]) -> bytes:
    """The stamped graph, with unique node names such as `bert.encoder.layer.7.output.dense/MatMul`."""
    proto = ir.to_proto(model)
    counts: Counter[str] = Counter()
    for node in all_nodes(proto.graph):
        name = f"{node.name}/{node.op_type}"
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
    proto.graph.ClearField("value_info")  # it would repeat the type of every weight
    stamp(proto, signature, bounds)
    return bytes(proto.SerializeToString())


def capture_part(
    original: TorchOriginal,
    recipe: Recipe,
    part: TracedPart,
    stacks: list[Stack],
    fusion: "DecoderFusion | None" = None,
) -> Captured:
    """Capture one part of the patched model, with only the first layers of each of `stacks`."""
    root = original.module
    with shortened(root, stacks), traceable(root), torch.no_grad():
        unit = _unit(original, recipe, part)
        with fusion.applied_to(root, unit) if fusion else nullcontext(unit) as traced:
            return capture(root, traced)


def _unit(original: Any, recipe: Recipe, part: TracedPart) -> Unit:
    if (signature := recipe.signature).media:
        from onnxproof.exporters.torch.multimodal_units import MultimodalUnits

        return MultimodalUnits(original, recipe).unit(part)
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
    libraries = {"torch", "onnxproof", "onnxscript", "sympy"}
    own = [frame for frame in frames if libraries.isdisjoint(Path(frame.filename).parts)]
    return f" (at {Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def run_captured(original: TorchOriginal, recipe: Recipe, program: Program, case: Case, spool: Path) -> Spooled | None:
    """Run a case through the captured program, which tells a fault of the capture from one of the translation.

    None if the model cannot be captured again, or the graph has other inputs.
    """
    try:
        captured = capture_part(original, recipe, "model", [])
    except Exception:  # an error here must not be taken for the captured program's refusal of the case
        return None
    if set(captured.inputs) != set(program.graphs[0].inputs):
        return None
    return Spooled.write(Stepper(lambda path: _ProgramSession(captured)).open(program).run(case), spool)


class _ProgramSession:
    def __init__(self, captured: Captured) -> None:
        self._captured, self._module = captured, captured.program.module(check_guards=False)

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        tensors = as_tensors(feeds)
        with torch.no_grad():
            results = self._module(*(tensors[name] for name in self._captured.inputs))
        by_name = dict(zip(self._captured.outputs, results, strict=False))
        return [by_name[name].detach().numpy() for name in outputs]
