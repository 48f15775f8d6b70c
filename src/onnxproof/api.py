"""The public functions: keyword arguments in, option records out."""

import inspect
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, Unpack, get_type_hints

from onnxproof.cases.given import GivenInputs
from onnxproof.compat.additions import Additions, Samples
from onnxproof.compat.configs import ExporterConfig
from onnxproof.core.case import ArraySample
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import ExportOptions, LoadOptions, ModuleOptions, declared_in
from onnxproof.core.report import Report
from onnxproof.core.text import Progress, silent
from onnxproof.keywords import CompressKeywords, DetectKeywords, ExportKeywords, PathLike, VerifyKeywords, load_options
from onnxproof.sources.opening import detect_model, is_plain
from onnxproof.verifier.settings import CheckOptions
from onnxproof.views.command import command_from_call
from onnxproof.views.report_files import check_report_paths, write_reports
from onnxproof.workflows.compress import compress_graphs
from onnxproof.workflows.export import export_model
from onnxproof.workflows.option_records import option_records
from onnxproof.workflows.publishing import require_apart
from onnxproof.workflows.verify import verify_model

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _takes(keywords: type) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Spell out a function's `**options` in its signature and its docstring's Args, and refuse any others."""
    declared = declared_in(keywords)
    hints = get_type_hints(keywords, localns={"ExporterConfig": ExporterConfig})

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        own = inspect.signature(function)
        *parameters, options = own.parameters.values()
        entries = []
        for name, each in declared.items():
            keyword = inspect.Parameter(name, options.KEYWORD_ONLY, default=each.default, annotation=hints[name])
            parameters.append(keyword)
            text = f"{name}: {each.python or each.help}"
            entries += textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
        signature = own.replace(parameters=parameters)

        @wraps(function)
        def checked(*arguments: _Parameters.args, **given: _Parameters.kwargs) -> _Result:
            for name in given:
                if name not in signature.parameters:
                    raise TypeError(f"{function.__name__}() got an unexpected keyword argument '{name}'")
            return function(*arguments, **given)

        vars(checked)["__signature__"] = signature
        checked.__annotations__ = {each.name: each.annotation for each in parameters}
        checked.__annotations__["return"] = own.return_annotation
        checked.__doc__ = re.sub(r" +\*\*options: .*", lambda _: "\n".join(entries), inspect.getdoc(function) or "")
        return checked

    return decorate


@_takes(DetectKeywords)
def detect(model: object, **options: Unpack[DetectKeywords]) -> Checkpoint:
    """Find a model's framework, library and task, without loading it.

    Args:
        model: A folder, a weights file, a Hub name or URL, or a loaded model.
        **options: See `DetectKeywords`.

    Returns:
        What was found, with the evidence for each fact.

    Example:
        >>> onnxproof.detect("dslim/bert-base-NER").task
        'token-classification'
    """
    return detect_model(model, load_options(options))


@_takes(ExportKeywords)
def export(model: object, output: PathLike, **options: Unpack[ExportKeywords]) -> Report:
    """Export a model to ONNX, verify the graphs against it, and publish them in a folder if they pass.

    Args:
        model: A checkpoint's folder, a Hub name, `file.py:function`, a `.pt2` file, or a loaded model.
        output: The folder to write.
        **options: See `ExportKeywords`.

    Returns:
        The report, whose verdict is `pass`, or `unverified` with `verify=False`.

    Raises:
        OnnxproofError: Nothing could be exported, or the verdict is `fail` or `inconclusive`. After a verdict the
            error's `report` has the evidence, and the files stay in `output.failed`.

    Example:
        >>> onnxproof.export("dslim/bert-base-NER", "ner-onnx", dtype="fp16").verdict
        'pass'
    """
    making, load, check = _records(model, options)
    command = command_from_call("export", (model, output), ExportKeywords, options)
    workflow = partial(export_model, model, Path(output), replace(making, command=command), load, check)
    return _published(workflow, Path(output), options.get("report", ()), command)


@_takes(CompressKeywords)
def compress(onnx: PathLike, output: PathLike, **options: Unpack[CompressKeywords]) -> Report:
    """Quantise, halve or optimise float32 graphs from any exporter, and publish the result in a folder if it passes.

    Args:
        onnx: The graphs: a file, a folder or a Hub name.
        output: The folder to write.
        **options: See `CompressKeywords`.

    Returns:
        The report, whose verdict is `pass`.

    Raises:
        OnnxproofError: As `export` does.

    Example:
        >>> onnxproof.compress("ner-onnx", "ner-int8", quantize="int8").verdict
        'pass'
    """
    original = options.get("original")
    making, load, check = _records(onnx if original is None else original, options)
    workflow = partial(compress_graphs, onnx, Path(output), original, making, load, check)
    command = command_from_call("compress", (onnx, output), CompressKeywords, options)
    return _published(workflow, Path(output), options.get("report", ()), command)


def _published(
    workflow: Callable[[Progress], Report], output: Path, reports: PathLike | Sequence[PathLike], command: str | None
) -> Report:
    paths = check_report_paths(reports)
    require_apart(paths, output)
    result = workflow(silent).model_copy(update={"command": command})
    write_reports(result, paths)
    result.raise_for_verdict()
    return result


@_takes(VerifyKeywords)
def verify(model: object, onnx: PathLike, **options: Unpack[VerifyKeywords]) -> Report:
    """Check that ONNX graphs, from any exporter, behave like the original model.

    Args:
        model: The original: a checkpoint's folder, a Hub name, an ONNX file, or a loaded model.
        onnx: The graphs: a file, a folder or a Hub name.
        **options: See `VerifyKeywords`.

    Returns:
        The report, whatever its verdict. It is true only for a pass.

    Raises:
        OnnxproofError: Nothing was judged, because of a bad argument or an unusable model.

    Example:
        >>> report = onnxproof.verify("dslim/bert-base-NER", "ner-onnx", report="ner.html")
        >>> assert report, report.reason
    """
    _, load, check = _records(model, options)
    paths = check_report_paths(options.get("report", ()))
    command = command_from_call("verify", (model, onnx), VerifyKeywords, options)
    result = verify_model(model, onnx, load, check, silent).model_copy(update={"command": command})
    write_reports(result, paths)
    return result


def _records(
    model: object, given: ExportKeywords | CompressKeywords | VerifyKeywords
) -> tuple[ExportOptions, LoadOptions, CheckOptions]:
    """The option records, with what only Python can give: samples in memory, a config and a module's axes."""
    files, samples = _files_and_samples(given.get("inputs"))
    axes = None if isinstance(given.get("dynamic_axes"), bool) else given.get("dynamic_axes")
    module = ModuleOptions()
    if is_plain(model):  # its samples say how it is called, and any other model's are just more cases
        samples, module = None, ModuleOptions(samples, axes)
    elif axes is not None:
        reason = "dynamic_axes names axes only for a plain PyTorch module: this model has its own"
        raise OnnxproofError(f"{reason}. Drop it.")
    additions = Additions.read(given.get("config"), samples)
    calibration_files, calibration = _files_and_samples(given.get("calibration"))
    paths = {"inputs": files, "calibration": calibration_files}
    making, load, check = option_records({**given, **paths, "task": additions.task(given.get("task"))})
    if calibration is not None:
        learnt_from = [ArraySample(name, each) for name, each in Additions.read(None, calibration).samples.items()]
        making = replace(making, calibration=GivenInputs(arrays=learnt_from))
    if additions.samples and not making.verify:
        raise OnnxproofError("inputs are cases for the verification, which verify=False turns off. Drop either.")
    arrays = [ArraySample(name, each) for name, each in additions.samples.items()]
    check = replace(check, given=replace(check.given, arrays=arrays), complete=additions.completion)
    return making, replace(load, module=module), check


def _files_and_samples(inputs: Any) -> tuple[list[PathLike], Samples | None]:
    if isinstance(inputs, str | os.PathLike):
        return [inputs], None
    if isinstance(inputs, list | tuple) and inputs and all(isinstance(each, str | os.PathLike) for each in inputs):
        return list(inputs), None
    return [], inputs
