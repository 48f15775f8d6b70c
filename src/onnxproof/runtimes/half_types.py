"""Finds out before any slow work whether each runtime computes in a half type at all."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.precision import Precision
from onnxproof.processes.hosts import Child
from onnxproof.processes.messages import WorkError
from onnxproof.runtimes.choices import RunOptions
from onnxproof.runtimes.registry import DEFAULT_RUNTIME, Runtime, choose_runtimes

_TYPES = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}
_TRIAL = """
<ir_version: 8, opset_import: ["" : 17]>
trial (float[8, 8] x) => (float[8, 8] y) {{
    half = Cast<to = {kind}>(x)
    product = MatMul(half, half)
    sum = Add(product, half)
    y = Cast<to = 1>(sum)
}}
"""


def require_type_runs(precision: Precision, options: RunOptions) -> None:
    for runtime in choose_runtimes(options) if precision in _TYPES else ():
        if (runtime, precision) == (DEFAULT_RUNTIME, "fp16"):  # it falls back on float32 kernels
            continue
        try:
            with Child(Runtime, *vars(runtime).values()) as child:
                child.call(_try_type, precision)
        except WorkError as error:
            where = runtime.provider.name if runtime.provider else runtime.label
            raise OnnxproofError(
                f"{where} cannot compute in {precision}, so such a graph cannot be checked on it "
                f"({str(error).rstrip('.')}). Choose another --provider or --runtime, or another type."
            ) from error


def _try_type(runtime: Runtime, precision: Precision) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.onnx")
        onnx.save(onnx.parser.parse_model(_TRIAL.format(kind=_TYPES[precision])), path)
        runtime.open(path).run(["y"], {"x": np.ones((8, 8), np.float32)})
