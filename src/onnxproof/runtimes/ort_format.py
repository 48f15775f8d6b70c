"""Reads ONNX Runtime's own file format, `.ort`, by having it write the graph as ONNX."""

from pathlib import Path

import onnx

from onnxproof.core.errors import GraphError
from onnxproof.core.folders import scratch_folder
from onnxproof.processes.hosts import Child
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import reported_as
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession


def load_ort(path: Path) -> onnx.ModelProto:
    """The graph with its weights. Raises GraphError if ONNX Runtime cannot read the file."""
    with scratch_folder() as folder, reported_as(f"Reading {path} in ONNX Runtime's format", GraphError):
        with Child(Path, path, effort=Effort(weight_bytes=path.stat().st_size, slow=True)) as child:
            child.call(_convert, folder / "model.onnx")
        model = onnx.load(folder / "model.onnx")
    model.graph.name = model.graph.name or "graph"  # the format keeps none, and ONNX's checker wants one
    return model


def _convert(path: Path, target: Path) -> None:
    OnnxRuntimeSession(path, optimised=False, save_as=target)
