"""Translates a captured program into an ONNX graph that names its weights and does not hold them."""

import ast

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from onnxproof.core.options import DEFAULT_OPSET
from onnxproof.exporters.torch.capture import ROOT, Captured, Dimension
from onnxproof.exporters.torch.decomposition import skip_second_trace_if_possible
from onnxproof.exporters.torch.operators import translations
from onnxproof.exporters.torch.opset import lower_opset
from onnxproof.exporters.torch.translator_table import remembered_table
from onnxproof.exporters.torch.weightless import placeholder, prune
from onnxproof.exporters.torch.weights import find_weight


def translate(captured: Captured, root: torch.nn.Module, opset: int) -> onnx.ModelProto:
    """Each node is named after its module, and nothing else of the trace is kept: stack traces hold users' paths."""
    skip_second_trace_if_possible(captured.program)
    with remembered_table():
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
    proto = ir.serde.serialize_model(model)
    if opset < DEFAULT_OPSET:
        proto = lower_opset(proto, opset)
    _tidy(proto, captured, weights)
    return proto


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


def _weights_as_inputs(graph: ir.Graph, root: torch.nn.Module) -> set[str]:
    """So the optimiser derives no constant from a weight, and the graph serves any weights of these shapes."""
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


def _tidy(model: onnx.ModelProto, captured: Captured, weights: set[str]) -> None:
    graph = model.graph
    inputs = list(graph.input)
    for field in ("input", "value_info", "metadata_props"):
        graph.ClearField(field)
    graph.input.extend(value for value in inputs if value.name not in weights)
    graph.initializer.extend(placeholder(value) for value in inputs if value.name in weights)
    for value in graph.input:
        _declare(value, captured.inputs[value.name])
    for value in graph.output:
        _declare(value, captured.outputs[value.name])
    prune(graph)


def _declare(value: onnx.ValueInfoProto, shape: list[Dimension]) -> None:
    value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
