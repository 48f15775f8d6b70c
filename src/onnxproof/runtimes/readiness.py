"""Shows before any slow work that a provider really starts, and that an added runtime can be loaded."""

from pathlib import Path

import numpy as np
import onnx

from onnxproof.core.errors import OnnxproofError
from onnxproof.processes.hosts import Child
from onnxproof.processes.messages import WorkError
from onnxproof.runtimes.choices import RunOptions
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.providers import CPU, Provider
from onnxproof.runtimes.registry import Runtime, choose_runtimes

# Every provider that computes at all takes one of these operators.
_TRIAL = """
<ir_version: 8, opset_import: ["" : 17]>
trial (float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {
    features = Conv(x, kernel)
    positive = Relu(features)
    y = MatMul(positive, matrix)
}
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
    model = onnx.parser.parse_model(_TRIAL)
    for name, shape in (("kernel", (8, 8, 1, 1)), ("matrix", (8, 8))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    session = OnnxRuntimeSession(Path("a trial graph"), provider, content=model.SerializeToString())
    session.run(["y"], {"x": np.ones((1, 8, 8, 8), np.float32)})


def _try_loading(runtime: Runtime) -> None:
    runtime.opener()
