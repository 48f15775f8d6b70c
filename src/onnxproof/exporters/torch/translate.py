"""Translates a captured program into an ONNX graph that names its weights and does not hold them."""

import ast

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from onnxproof.core.options import DEFAULT_OPSET
from onnxproof.exporters.torch.capture import ROOT, Captured
from onnxproof.exporters.torch.decomposition import skip_second_trace_if_possible
from onnxproof.exporters.torch.editing import prune
from onnxproof.exporters.torch.operators import translations
from onnxproof.exporters.torch.opset import lower_opset
from onnxproof.exporters.torch.weightless import make_placeholder
from onnxproof.exporters.torch.weights import find_weight
from onnxproof.sources.pytorch.private_api import remembering_translations


def translate(captured: Captured, root: torch.nn.Module, opset: int) -> ir.Model:
    """The weightless graph. Nodes are named after their modules, and keep no stack trace: those hold users' paths."""
    skip_second_trace_if_possible(captured.program)
    with remembering_translations():
        program = torch.onnx.export(
            captured.program,
            input_names=list(captured.inputs),
            output_names=list(captured.outputs),
            opset_version=max(opset, DEFAULT_OPSET),
            custom_translation_table=translations(captured.program, opset),
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model
    weights = _weights_as_inputs(model.graph, root)
    _simplify(model)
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
        if name != value.name and find_weight(root, name) is not None:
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
