"""Names the operator whose translation is wrong, by translating the captured program again with every value exposed."""

from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.exporters.faults import Fault
from onnxproof.exporters.recipe import Recipe
from onnxproof.exporters.torch.capture import Unit, capture, whole_model
from onnxproof.exporters.torch.editing import placeholders
from onnxproof.exporters.torch.explaining import operator_fault
from onnxproof.exporters.torch.tracing import capture_part
from onnxproof.exporters.torch.translate import translate
from onnxproof.exporters.torch.weights import bound_weight
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, as_tensors

_MOST_WEIGHTS, _MOST_NODES = 50_000_000, 1000  # all values are held at once, twice
_BEYOND_ROUNDING = 1e-3
_EXPOSED = "exposed."


class _Exposing(torch.fx.Interpreter):
    def values(self, inputs: Tensors) -> Tensors:
        self._values: Tensors = {}
        self.run(*inputs.values())
        return self._values

    def run_node(self, node: torch.fx.Node) -> Any:
        result = super().run_node(node)
        is_computed = node.op == "call_function" and isinstance(result, torch.Tensor)
        if is_computed and not result.is_complex() and "empty" not in node.name:
            self._values[_EXPOSED + node.name] = result.clone()
        return result


def first_mistranslated(original: TorchOriginal, recipe: Recipe, case: Case) -> Fault | None:
    """None if all agree, or the model is too large to ask."""
    if sum(each.numel() for each in original.module.parameters()) > _MOST_WEIGHTS:
        return None
    module = capture_part(original, recipe, "model", []).program.module(check_guards=False)
    if len(module.graph.nodes) > _MOST_NODES:
        return None
    unit = whole_model(original, recipe.signature)
    feeds = {name: case.inputs[name] for name in unit.examples}
    actual = _translated_values(module, replace(unit, forward=_Exposing(module).values), recipe.opset, feeds)
    with torch.no_grad():
        desired = _Exposing(module).values(as_tensors(feeds))
    for node in module.graph.nodes:
        if (name := _EXPOSED + node.name) in desired and not _agrees(actual[name], desired[name].numpy()):
            return operator_fault(node.args[0] if node.target is getitem else node)
    return None


def _translated_values(module: torch.nn.Module, unit: Unit, opset: int, feeds: Arrays) -> Arrays:
    model = translate(capture(module, unit), module, opset)
    for value, shape in placeholders(model.graph).items():
        value.const_value = ir.tensor(bound_weight(module, str(value.name), False, shape).numpy(), name=value.name)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def _agrees(actual: Array, desired: Array) -> bool:
    if actual.shape != desired.shape or np.array_equal(actual, desired, equal_nan=True):
        return actual.shape == desired.shape
    return desired.dtype.kind == "f" and distance([Pair(actual, desired)]).error <= _BEYOND_ROUNDING
