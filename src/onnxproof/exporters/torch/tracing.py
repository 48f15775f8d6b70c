"""From an original to a weightless graph: capture, translate, and repeat the layers that were left out."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir
import torch

from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_names import PAST
from onnxproof.core.graph_walk import all_nodes
from onnxproof.exporters.exporter import stamp
from onnxproof.exporters.recipe import Recipe, Traced, TracedPart
from onnxproof.exporters.torch.branching import Graph, along_all_paths
from onnxproof.exporters.torch.capture import Captured, Unit, capture, whole_model
from onnxproof.exporters.torch.decoder_forms import decoder_forms
from onnxproof.exporters.torch.editing import lay_out_weights, merge_tied
from onnxproof.exporters.torch.explaining import causes, require_opset, trace_error
from onnxproof.exporters.torch.free_numbers import free_numbers
from onnxproof.exporters.torch.fusion.logits import keep_asked_logits
from onnxproof.exporters.torch.fusion.projections import pack_projections
from onnxproof.exporters.torch.grouped_products import spell_out_grouped_products
from onnxproof.exporters.torch.patches.table import traceable
from onnxproof.exporters.torch.paths import Route
from onnxproof.exporters.torch.stacks import Stack, find_stacks, repeat_stack, shortened
from onnxproof.exporters.torch.states.nodes import write_recurrences
from onnxproof.exporters.torch.translate import translate
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Stepper
from onnxproof.processes.spool import Spooled
from onnxproof.sources.pytorch.memory import restored_afterwards, values_restored
from onnxproof.sources.pytorch.original import TorchOriginal, as_tensors
from onnxproof.sources.pytorch.private_api import decomposition_of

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
            cause = first_line(list(causes(error))[-1], 160)
            note = f"All layers were traced, since they could not be repeated: {cause}"
    try:
        tracing = recipe.tracing
        if recipe.can_branch_in(part) and (tracing.branches or tracing.sizes != ({},) or tracing.tracer != "export"):
            return _trace_with_branches(original, recipe, part)
        return replace(_trace(original, recipe, part, []), note=note)
    except (OnnxproofError, MemoryError):
        raise
    except Exception as error:
        raise trace_error(error, original.module) from error


def _trace_with_branches(original: TorchOriginal, recipe: Recipe, part: TracedPart) -> Traced:
    whole = along_all_paths(original.module, recipe, partial(_one_path, original, part))
    graph = _serialised(whole.model, recipe, whole.bounds)
    return Traced((graph,), note=whole.note, pins=whole.pins, untested=whole.untested)


def _one_path(original: TorchOriginal, part: TracedPart, recipe: Recipe, route: Route) -> Graph:
    root = original.module
    if recipe.tracing.tracer == "torchscript":
        from onnxproof.exporters.torch.torchscript import TorchScriptTrace

        # A side that the example would not take may initialise a layer, and here it runs on real tensors.
        with values_restored(root, with_weights=bool(route.forced)), restored_afterwards(root), torch.no_grad():
            traced = TorchScriptTrace(root, _unit(original, recipe, part), recipe.tracing, route)
            graph = Graph(traced.model(recipe.opset), sorted(traced.bounds))
    else:
        captured = capture_part(original, recipe, part, [], route=route)
        graph = Graph(translate(captured, root, recipe.opset), captured.bounds, captured.pins)
        write_recurrences(graph.model, fused=False)
        spell_out_grouped_products(graph.model.graph)
    merge_tied(graph.model.graph, root)
    lay_out_weights(graph.model.graph)
    return graph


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
    graphs = tuple(_serialised(ir.to_proto(form), recipe, captured.bounds) for form in forms)
    layers = tuple(f"{stack.path}: {stack.traced} of {stack.length} layers traced" for stack in repeated)
    return Traced(graphs, layers, pins=captured.pins, fusion=fusion.record(model.graph) if fusion else None)


def _fusion(recipe: Recipe) -> "DecoderFusion | None":
    if not recipe.fuse:
        return None
    from onnxproof.exporters.torch.fusion.decoder import DecoderFusion  # which imports transformers

    return DecoderFusion(recipe)


def _serialised(proto: onnx.ModelProto, recipe: Recipe, bounds: list[int]) -> bytes:
    """The stamped graph, with unique node names such as `bert.encoder.layer.7.output.dense/MatMul`."""
    require_opset(proto, recipe.opset)
    counts: Counter[str] = Counter()
    for node in all_nodes(proto.graph):
        name = f"{node.name}/{node.op_type}"
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
    proto.graph.ClearField("value_info")  # it would repeat the type of every weight
    stamp(proto, recipe.signature, bounds)
    return bytes(proto.SerializeToString())


def capture_part(
    original: TorchOriginal,
    recipe: Recipe,
    part: TracedPart,
    stacks: list[Stack],
    fusion: "DecoderFusion | None" = None,
    route: Route | None = None,
) -> Captured:
    """Capture one part of the patched model, with only the first layers of each of `stacks`."""
    root, tracing = original.module, recipe.tracing
    numbers = free_numbers(root, tracing.free_numbers) if tracing.free_numbers else nullcontext()
    with shortened(root, stacks), traceable(root), torch.no_grad():
        unit = _unit(original, recipe, part)
        with fusion.applied_to(root, unit) if fusion else nullcontext(unit) as traced, numbers:
            captured = capture(root, traced, route)
    if not tracing.decomposed:
        return captured
    operators = {node.target for node in captured.program.graph.nodes if str(node.target) in tracing.decomposed}
    forms: dict[Any, Any] = {operator: decomposition_of(operator) for operator in operators}
    return replace(captured, program=captured.program.run_decompositions(forms))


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
