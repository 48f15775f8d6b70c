"""Runs a graph on OpenVINO's CPU device, in float32."""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np

from onnxproof.core.case import Array, Arrays
from onnxproof.core.graph_names import LOGITS_TO_KEEP
from onnxproof.runtimes.linked_model import without_links

# Left to itself, OpenVINO computes in bfloat16 or float16 where the processor can, and keeps caches in 8 bits.
_IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_MISSING_OPERATORS = re.compile(r"(?:No conversion rule found for|does not support the following ONNX) operations: .*")


class OpenVinoSession:
    def __init__(self, path: Path) -> None:
        # Importing the model converter, as `import openvino` does where it can, sends a usage event.
        for module in ("openvino.tools.ovc", "openvino_telemetry"):
            sys.modules[module] = None  # type: ignore[assignment]
        core = import_module("openvino").Core()
        try:
            with without_links(path) as (graph,):
                self._model = core.compile_model(core.read_model(str(graph)), "CPU", _IN_FLOAT32)
        except Exception as error:
            if missing := _MISSING_OPERATORS.search(str(error)):
                raise NotImplementedError(missing[0]) from error
            raise _gist(error) from error
        self._request = self._model.create_infer_request()
        self._inputs = {name for port in self._model.inputs for name in port.get_names()}

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        if LOGITS_TO_KEEP in feeds and LOGITS_TO_KEEP not in self._inputs:
            raise NotImplementedError(f"it takes the default of {LOGITS_TO_KEEP} for a constant")
        try:  # OpenVINO drops the inputs that nothing reads
            results = self._request.infer({name: array for name, array in feeds.items() if name in self._inputs})
        except RuntimeError as error:
            raise _gist(error) from error
        return [np.asarray(results[self._model.output(name)]) for name in outputs]


def _gist(error: Exception) -> RuntimeError:
    """The error without the places in OpenVINO's source that it passed through."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Exception from")]
    return RuntimeError(" ".join(lines) or str(error))
