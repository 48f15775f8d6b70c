"""Runs a graph in ONNX Runtime and a model in PyTorch, for the cross-checks."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

CACHE = re.compile(r"past_\w+\.\d")
Arrays = dict[str, Any]


def as_past(outputs: Arrays) -> Arrays:
    return {
        name.replace("present.", "past_key_values.").replace("present_", "past_"): value
        for name, value in outputs.items()
    }


def call(model: Any, inputs: Arrays) -> Any:
    with torch.no_grad():
        return model(**{name: torch.tensor(array) for name, array in inputs.items()})


def session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(graph: Any, arrays: Arrays) -> Arrays:
    results = graph.run(None, {spec.name: np.ascontiguousarray(arrays[spec.name]) for spec in graph.get_inputs()})
    return {spec.name: result for spec, result in zip(graph.get_outputs(), results, strict=True)}
