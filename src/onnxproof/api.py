"""The public functions: keyword arguments in, option records out."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from onnxproof.comparison.tolerance import ToleranceOption
from onnxproof.compat.additions import Additions
from onnxproof.compat.configs import ExporterConfig
from onnxproof.compat.samples import Samples
from onnxproof.core.checkpoint import Checkpoint, HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import DEFAULT_OPSET, ExportOptions, LoadOptions, ModuleOptions
from onnxproof.core.precision import Precision, plan_variants
from onnxproof.core.progress import silent
from onnxproof.core.report import Report
from onnxproof.verifier.settings import CheckOptions
from onnxproof.views.command import command_from_call
from onnxproof.views.report_files import check_report_paths, write_reports
from onnxproof.workflows.export import export_model
from onnxproof.workflows.option_records import option_records
from onnxproof.workflows.originals import detect_model
from onnxproof.workflows.plain_modules import is_plain
from onnxproof.workflows.verify import verify_model

PathLike = str | os.PathLike[str]
DynamicAxes = Mapping[str, Mapping[int, str]]


def detect(
    model: object,
    *,
    framework: str | None = None,
    library_name: str | None = None,
    task: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | Path | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """The framework, library and task of a folder, a Hub name or a loaded model, with the evidence for each."""
    hub = HubOptions(revision, subfolder, cache_dir, token, trust_remote_code)
    return detect_model(model, LoadOptions(hub, framework, library_name, task))


def export(
    model: object,
    output: PathLike,
    *,
    task: str | None = None,
    config: ExporterConfig | None = None,
    inputs: object = None,
    opset: int = DEFAULT_OPSET,
    dynamic_axes: bool | DynamicAxes = True,
    monolith: bool = False,
    layout: Literal["optimum", "hub"] = "optimum",
    dtype: str | Sequence[str] = (),
    quantize: str | Sequence[str] = (),
    optimize: str | Sequence[str] = (),
    overwrite: bool = False,
    verify: bool = True,
    full_trace: bool = False,
    cache: bool = True,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    val_range: Mapping[str, tuple[float, float]] | None = None,
    runtime: str | Sequence[str] = (),
    provider: str | None = None,
    device: str | None = None,
    atol: ToleranceOption = None,
    rtol: ToleranceOption = None,
    min_top1: float | None = None,
    min_cosine: float | None = None,
    max_kl: float | None = None,
    max_error: float | None = None,
    seed: int = 0,
    budget: float | None = None,
    thorough: bool = False,
    diagnose: bool = True,
    report: PathLike | Sequence[PathLike] = (),
    save_cases: PathLike | None = None,
    shapes: Mapping[str, int] | None = None,
    pad_token_id: int | None = None,
    framework: str | None = None,
    library_name: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | Path | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Export `model` into the folder `output`, and verify the result.

    Raises if the verdict is `fail` or `inconclusive`; the error's `report` has the evidence, and the files stay in
    `output.failed`. `inputs` are samples that become extra cases, and `config` adds its generators' cases and its
    tolerances. A plain PyTorch module needs `inputs`, and its `dynamic_axes` may be stated, as in
    `{"x": {0: "batch_size"}}`. The other options are those of `onnxproof export`.
    """
    arguments = dict(locals())
    command = command_from_call(export, arguments)
    load, check = _records(arguments)
    steps = ([each] if isinstance(each, str) else each or () for each in (dtype, quantize, optimize))
    variants = plan_variants(*steps, side_by_side=layout == "hub")
    options = ExportOptions(
        opset, dynamic_axes is not False, monolith, layout, overwrite, verify, full_trace, cache, variants
    )
    paths = check_report_paths(report)
    result = export_model(model, Path(output), options, load, check, silent).model_copy(update={"command": command})
    write_reports(result, paths)
    result.raise_for_verdict()
    return result


def verify(
    model: object,
    onnx: PathLike,
    *,
    name_map: Mapping[str, str] | None = None,
    precision: Precision | None = None,
    dynamic_axes: DynamicAxes | None = None,
    task: str | None = None,
    config: ExporterConfig | None = None,
    inputs: object = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    val_range: Mapping[str, tuple[float, float]] | None = None,
    runtime: str | Sequence[str] = (),
    provider: str | None = None,
    device: str | None = None,
    atol: ToleranceOption = None,
    rtol: ToleranceOption = None,
    min_top1: float | None = None,
    min_cosine: float | None = None,
    max_kl: float | None = None,
    max_error: float | None = None,
    seed: int = 0,
    budget: float | None = None,
    thorough: bool = False,
    diagnose: bool = True,
    report: PathLike | Sequence[PathLike] = (),
    save_cases: PathLike | None = None,
    shapes: Mapping[str, int] | None = None,
    pad_token_id: int | None = None,
    framework: str | None = None,
    library_name: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    cache_dir: str | Path | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Hold an ONNX file or folder against `model`. Returns whatever the verdict: the report is true only for a pass.

    `inputs`, `dynamic_axes` and `config` are as for `export`. The other options are those of `onnxproof verify`.
    """
    arguments = dict(locals())
    command = command_from_call(verify, arguments)
    load, check = _records(arguments)
    paths = check_report_paths(report)
    result = verify_model(model, onnx, load, check, silent).model_copy(update={"command": command})
    write_reports(result, paths)
    return result


def _records(arguments: Mapping[str, Any]) -> tuple[LoadOptions, CheckOptions]:
    """With what only Python can give: samples in memory, a config and a module's axes."""
    files, samples = _files_and_samples(arguments["inputs"])
    samples, module = _for_cases_or_module(arguments["model"], samples, arguments["dynamic_axes"])
    additions = Additions.read(arguments["config"], samples)
    load, check = option_records({**arguments, "inputs": files, "task": additions.task(arguments["task"])})
    if additions.samples and not arguments.get("verify", True):
        raise OnnxproofError("inputs are cases for the verification, which verify=False turns off. Drop either.")
    return replace(load, module=module), replace(check, complete=additions.completion)


def _for_cases_or_module(
    model: object, samples: Samples | None, dynamic_axes: object
) -> tuple[Samples | None, ModuleOptions]:
    """A plain module's samples say how it is called. Any other model's are just more cases."""
    stated = None if isinstance(dynamic_axes, bool) else dynamic_axes
    if is_plain(model):
        return None, ModuleOptions(samples, stated)
    if stated is not None:
        raise OnnxproofError(
            "dynamic_axes names axes only for a plain PyTorch module: this model has its own. Drop it."
        )
    return samples, ModuleOptions()


def _files_and_samples(inputs: Any) -> tuple[list[PathLike], Samples | None]:
    if isinstance(inputs, str | os.PathLike):
        return [inputs], None
    if isinstance(inputs, list | tuple) and inputs and all(isinstance(each, str | os.PathLike) for each in inputs):
        return list(inputs), None
    return [], inputs
