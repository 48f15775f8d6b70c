"""Marks a graph as ours, with what was asked of it."""

import json
from importlib.metadata import version

import onnx

from onnxproof.core import graph_names as names
from onnxproof.core.signature import Signature


def stamp(model: onnx.ModelProto, signature: Signature, bounds: list[int]) -> None:
    model.producer_name, model.producer_version = "onnxproof", version("onnxproof")
    # The oldest that the opset allows, for old runtimes; functions came with 8.
    oldest = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(oldest, 8) if model.functions else oldest
    record = {
        names.DYNAMIC_AXES_KEY: json.dumps(list(signature.dynamic_axes)),
        names.TRACED_BOUNDS_KEY: json.dumps(bounds),
    }
    onnx.helper.set_model_props(model, record | ({names.TASK_KEY: signature.task} if signature.task else {}))
