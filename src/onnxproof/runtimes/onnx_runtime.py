"""Runs a graph on ONNX Runtime, at its default level of optimisation."""

import os
from collections.abc import Sequence
from pathlib import Path

from onnxproof.core.case import Array, Arrays
from onnxproof.core.graph_names import DATA_SUFFIX

# Packing copies every weight out of the mapped file. Results are the same without it, only later.
_LARGEST_PACKED = 1 << 31


class OnnxRuntimeSession:
    def __init__(self, path: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        data = path.with_name(path.name + DATA_SUFFIX)
        if data.is_file() and data.stat().st_size > _LARGEST_PACKED:
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        results: list[Array] = self._session.run(list(outputs), feeds)
        return results
