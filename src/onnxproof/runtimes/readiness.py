"""Shows before any slow work that a runtime loads, its provider starts, and it computes in a half type."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import real_path, scratch_folder
from onnxproof.core.options import Precision
from onnxproof.processes.hosts import Child
from onnxproof.processes.inherited import operator_libraries
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import WorkError
from onnxproof.runtimes.browser.page import Page
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.providers import Provider
from onnxproof.runtimes.registry import DEFAULT_RUNTIME, WEBGPU, RunOptions, Runtime, choose_runtimes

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


@contextmanager
def ready_to_run(options: RunOptions, precisions: Sequence[Precision] = ()) -> Iterator[None]:
    """Raises unless each runtime starts, and computes in those of the `precisions` that are half types.

    Inside, every session of ONNX Runtime has the custom operators.
    """
    token = operator_libraries.set(library_files(options))
    try:
        halves = [each for each in dict.fromkeys(precisions) if each in _TYPES]
        runtimes = choose_runtimes(options)
        if options.custom_ops:
            _require_start(DEFAULT_RUNTIME, halves)
        for runtime in (each for each in runtimes if each != DEFAULT_RUNTIME):
            _require_start(runtime, halves)
        for runtime in dict.fromkeys(DEFAULT_RUNTIME if each.generates else each for each in runtimes if not each.web):
            for precision in halves:
                _require_type_runs(runtime, precision)
        yield
    finally:
        operator_libraries.reset(token)


def require_float16_on_webgpu(options: RunOptions) -> None:
    """For graphs from elsewhere, whose types are known only once they have been found."""
    for runtime in (each for each in choose_runtimes(options) if each.name == WEBGPU):
        _require_start(runtime, ["fp16"])


def library_files(options: RunOptions) -> tuple[Path, ...]:
    """The libraries of custom operators. By a bare name, the system would search its own folders instead."""
    paths = tuple(dict.fromkeys(map(real_path, options.custom_ops)))
    if missing := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113
        raise OnnxproofError(f"--custom-ops {missing[0]} is no file. Give the path of a shared library.")
    return paths


def _require_start(runtime: Runtime, halves: Sequence[Precision]) -> None:
    try:
        if runtime.web:
            with scratch_folder() as folder, Child(Page, runtime.web, runtime.name, folder) as page:
                page.call(_try_page, folder, halves, effort=Effort(slow=True))
        elif runtime.provider:
            with Child(Provider, *vars(runtime.provider).values()) as child:
                child.call(_try_provider)
        elif not runtime.is_built_in:
            with Child(Runtime, runtime.name, runtime.target, runtime.package) as other:
                other.call(_try_loading)
    except WorkError as error:
        parts = f"Chromium and {runtime.web.folder}" if runtime.web else "its device, driver and libraries"
        raise OnnxproofError(
            f"The runtime {runtime.label} cannot start: {str(error).rstrip('.')}. "
            f"Check {parts}; --verbose shows the whole error."
        ) from error


def _trial_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model(_PROVIDER_TRIAL)
    for name, shape in (("kernel", (8, 8, 1, 1)), ("matrix", (8, 8))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    return model


def _try_provider(provider: Provider) -> None:
    session = OnnxRuntimeSession(Path("a trial graph"), provider, content=_trial_model().SerializeToString())
    session.run(["y"], {"x": np.ones((1, 8, 8, 8), np.float32)})


def _try_page(page: Page, folder: Path, halves: Sequence[Precision]) -> None:
    if "bf16" in halves:
        raise OnnxproofError("onnxruntime-web cannot compute in bf16. Use --dtype fp16, or another --runtime.")
    if halves and page.adapter and not page.adapter.has_float16:
        raise OnnxproofError(
            f"The WebGPU adapter ({page.adapter.name}) lacks shader-f16, so a graph in float16 cannot be checked on "
            "it. Use a machine whose GPU has that feature, or --runtime wasm, or a variant that computes in float32."
        )
    onnx.save(_trial_model(), folder / "trial.onnx")
    page.load(folder / "trial.onnx").run(["y"], {"x": np.ones((1, 8, 8, 8), np.float32)})


def _try_loading(runtime: Runtime) -> None:
    runtime.opener()


def _require_type_runs(runtime: Runtime, precision: Precision) -> None:
    if (runtime, precision) == (DEFAULT_RUNTIME, "fp16"):  # it falls back on float32 kernels
        return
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
