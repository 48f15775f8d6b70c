"""Rewrites of a graph file that users apply after an export."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime


def optimise(path: Path, settings: Mapping[str, str] | None = None) -> None:
    """Replaces the graph with ONNX Runtime's fused form of it, at the highest level that suits any processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.log_severity_level = 3
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])


def move_weights_out(path: Path) -> Path:
    """Returns the external data file."""
    data = path.with_suffix(".onnx_data")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=data.name)
    return data
