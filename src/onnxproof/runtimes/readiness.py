"""Shows before any slow work that a runtime loads, its provider starts, and it computes in a half type."""

from pathlib import Path

import numpy as np
import onnx

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import scratch_folder
from onnxproof.core.options import Precision
from onnxproof.processes.hosts import Child
from onnxproof.processes.messages import WorkError
from onnxproof.runtimes.onnx_runtime import CPU, OnnxRuntimeSession, Provider
from onnxproof.runtimes.registry import DEFAULT_RUNTIME, RunOptions, Runtime, choose_runtimes

# Every provider that computes at all takes one of these operators.
_PROVIDER_TRIAL = """
<ir_version: 8, opset_import: ["" : 17]>
trial (float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {
    features = Conv(x, kernel)
    positive = Relu(features)
    y = MatMul(positive, matrix)
}
"""
_TYPES = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}
_TYPE_TRIAL = """
<ir_version: 8, opset_import: ["" : 17]>
trial (float[8, 8] x) => (float[8, 8] y) {{
    half = Cast<to = {kind}>(x)
    product = MatMul(half, half)
    sum = Add(product, half)
    y = Cast<to = 1>(sum)
}}
"""


def require_ready(options: RunOptions) -> None:
    for runtime in choose_runtimes(options):
        try:
            if runtime.provider and runtime.provider != CPU:
                with Child(Provider, runtime.provider.name, runtime.provider.device_id) as child:
                    child.call(_try_provider)
            elif not runtime.is_built_in:
                with Child(Runtime, runtime.name, runtime.target, runtime.package) as other:
                    other.call(_try_loading)
        except WorkError as error:
            raise OnnxproofError(
                f"The runtime {runtime.label} cannot start: {str(error).rstrip('.')}. "
                "Check its device, driver and libraries; --verbose shows the whole error."
            ) from error


def _try_provider(provider: Provider) -> None:
    model = onnx.parser.parse_model(_PROVIDER_TRIAL)
    for name, shape in (("kernel", (8, 8, 1, 1)), ("matrix", (8, 8))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    session = OnnxRuntimeSession(Path("a trial graph"), provider, content=model.SerializeToString())
    session.run(["y"], {"x": np.ones((1, 8, 8, 8), np.float32)})


def _try_loading(runtime: Runtime) -> None:
    runtime.opener()


def require_type_runs(precision: Precision, options: RunOptions) -> None:
    if precision not in _TYPES:
        return
    for runtime in dict.fromkeys(DEFAULT_RUNTIME if each.generates else each for each in choose_runtimes(options)):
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
    with scratch_folder() as folder:
        path = folder / "trial.onnx"
        onnx.save(onnx.parser.parse_model(_TYPE_TRIAL.format(kind=_TYPES[precision])), path)
        runtime.open(path).run(["y"], {"x": np.ones((8, 8), np.float32)})
