"""Translates a captured program into an ONNX graph of the wanted opset, which names its weights and holds none."""

import ast
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import RMS_NORM
from onnxproof.core.options import DEFAULT_OPSET
from onnxproof.exporters.torch.capture import Captured
from onnxproof.exporters.torch.editing import computed, constant, make_placeholder, prune, turn_into
from onnxproof.exporters.torch.grouped_products import GROUPED_PRODUCT
from onnxproof.exporters.torch.operators.complex_numbers import compute_with_real_numbers
from onnxproof.exporters.torch.operators.rewrites import skip_second_trace_if_possible
from onnxproof.exporters.torch.operators.translations import translations
from onnxproof.exporters.torch.own_code import ROOT
from onnxproof.exporters.torch.weights import find_weight
from onnxproof.sources.pytorch.private_api import listing_operators_once, remembering_translations

_REDUCTIONS = {f"Reduce{kind}" for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod")}
# Attributes that older opsets lack, with the value that means what those do anyway.
_DEFAULTS = {"noop_with_empty_axes": 0, "antialias": 0, "keep_aspect_ratio_policy": "stretch", "reduction": "none"}


def translate(
    captured: Captured, root: torch.nn.Module, opset: int, rewrite: Callable[[ir.Model], None] | None = None
) -> ir.Model:
    """The weightless graph. Nodes are named after their modules, and keep no stack trace: those hold users' paths.

    `rewrite` gets the graph while its values still have shapes.
    """
    skip_second_trace_if_possible(captured.program)
    compute_with_real_numbers(captured.program)
    with remembering_translations(), listing_operators_once():
        program = torch.onnx.export(
            captured.program,
            input_names=list(captured.inputs),
            output_names=list(captured.outputs),
            opset_version=max(opset, DEFAULT_OPSET),
            custom_translation_table=translations(captured.program, opset) | GROUPED_PRODUCT,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model
    weights = _weights_as_inputs(model.graph, root)
    _simplify(model)
    if rewrite:
        rewrite(model)
    _name_after_modules(model.graph, weights)
    if opset < DEFAULT_OPSET:
        lower_opset(model, opset)
    _declare(model.graph, captured, weights)
    prune(model)
    return model


def _simplify(model: ir.Model) -> None:
    """onnxscript's optimiser without its pattern rules, which take most of its time and which runtimes have too."""
    passes.InlinePass()(model)
    # Folding a Resize runs it in Python, for minutes.
    onnxscript.optimizer.fold_constants(
        model, onnx_shape_inference=True, should_fold=lambda node: False if node.op_type == "Resize" else None
    )
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
    model.graph = model.graph.clone()  # the branches that were folded away still count as readers


def _weights_as_inputs(graph: ir.Graph, root: torch.nn.Module) -> set[str]:
    """Make the weights inputs, and return their names. Then nothing is folded from one, and any fine-tune fits."""
    names = set()
    for value in list(graph.initializers.values()):
        name = str(value.name).removeprefix(f"{ROOT}.")
        if name != value.name and (value.uses() or value.is_graph_output()) and find_weight(root, name) is not None:
            del graph.initializers[str(value.name)]
            value.const_value, value.name = None, name
            graph.inputs.append(value)
            names.add(name)
    return names


def _name_after_modules(graph: ir.Graph, weights: set[str]) -> None:
    modules: dict[ir.Node, str] = {}
    for node in ir.traversal.RecursiveGraphIterator(graph):
        inputs = [value for value in node.inputs if value is not None]
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            inside = [scope for scope in ast.literal_eval(scopes) if scope.startswith(f"{ROOT}.")]
            modules[node] = inside[-1].removeprefix(f"{ROOT}.") if inside else ""
        else:  # made by the optimiser
            owners = [str(value.name).rpartition(".")[0] for value in inputs if value.name in weights]
            owners += [modules[producer] for value in inputs if (producer := value.producer()) in modules and producer]
            modules[node] = owners[0] if owners else ""
        node.name, node.doc_string = modules[node], None
        node.metadata_props.clear()
        for value in (*inputs, *node.outputs):
            value.metadata_props.clear()


def _declare(graph: ir.Graph, captured: Captured, weights: set[str]) -> None:
    """Make the weights placeholders, and leave types only on inputs and outputs, with our names for the axes."""
    inputs = list(graph.inputs)
    graph.inputs.clear()
    graph.metadata_props.clear()
    for value in inputs:
        value.metadata_props.clear()
        if value.name in weights:
            make_placeholder(value)
            graph.register_initializer(value)
        else:
            value.shape = ir.Shape(captured.inputs[str(value.name)])
            graph.inputs.append(value)
    for value in (value for node in graph for value in node.outputs):
        value.doc_string = None
        if value.is_graph_output():
            value.shape = ir.Shape(captured.outputs[str(value.name)])
        else:
            value.type = value.shape = None


def lower_opset(model: ir.Model, opset: int) -> None:
    """Rewrite the model for an older opset. ONNX's own converter has no way down for layer normalisation."""
    for node in list(model.graph):
        _lower(model.graph, node, opset)
    for node in model.graph:
        _require_known(node, opset)
    model.opset_imports[""] = opset


def _lower(graph: ir.Graph, node: ir.Node, opset: int) -> None:
    attributes = node.attributes
    for name, default in _DEFAULTS.items():
        if name in attributes and attributes[name].value == default:
            del attributes[name]
    if node.op_type in _REDUCTIONS and len(node.inputs) > 1:  # their axes are an input from opset 18
        if (axes := node.inputs[1]) is not None and axes.const_value is not None:
            node.resize_inputs(1)
            if axes.const_value.size:
                attributes.add(ir.AttrInt64s("axes", axes.const_value.numpy().ravel().tolist()))
    elif node.op_type == "Split":
        attributes.pop("num_outputs", None)
    elif node.op_type == "LayerNormalization" and opset < 17 and attributes.get_int("axis", -1) < 0:
        _spell_out_layer_normalization(graph, node)
    elif node.op_type == "Shape" and opset < 15 and attributes:
        start, end = attributes.get_int("start", 0), attributes.get_int("end", 1 << 30)
        whole = computed(f"{node.outputs[0].name}_whole", "Shape", *node.inputs, before=node)
        turn_into(node, "Slice", whole, constant(graph, [start]), constant(graph, [end]))


def _spell_out_layer_normalization(graph: ir.Graph, node: ir.Node) -> None:
    x, scale, *bias = (value for value in node.inputs if value is not None)
    result, add = node.outputs[0].name, partial(computed, before=node)
    axes = list(range(node.attributes.get_int("axis", -1), 0))
    epsilon = constant(graph, node.attributes.get_float("epsilon", 1e-5), np.float32)
    centred = add(f"{result}_centred", "Sub", x, add(f"{result}_mean", "ReduceMean", x, axes=axes))
    variance = add(f"{result}_variance", "ReduceMean", add(f"{result}_square", "Mul", centred, centred), axes=axes)
    spread = add(f"{result}_spread", "Sqrt", add(f"{result}_padded", "Add", variance, epsilon))
    normal = add(f"{result}_normal", "Div", centred, spread)
    if bias:
        turn_into(node, "Add", add(f"{result}_scaled", "Mul", normal, scale), *bias)
    else:
        turn_into(node, "Mul", normal, scale)


def _require_known(node: ir.Node, opset: int) -> None:
    if node.domain or node.op_type == RMS_NORM:
        return
    schema = onnx.defs.get_schema(node.op_type, opset) if onnx.defs.has(node.op_type, opset) else None
    if not schema or len(node.inputs) > schema.max_input or not set(node.attributes) <= set(schema.attributes):
        raise OnnxproofError(
            f"Opset {opset} cannot express this model's {node.op_type} (in {node.name or 'its top module'}). "
            f"Leave --opset at {DEFAULT_OPSET}, or go higher."
        )
