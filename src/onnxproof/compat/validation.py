"""`validate_model_outputs`: one batch and a fixed tolerance, on the engine that `verify` uses."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.compat.additions import (
    DUMMY_CASE,
    atol_for_task,
    dummy_inputs,
    read_arrays,
    require_usable,
    with_output_tolerances,
    with_task,
)
from onnxproof.compat.configs import DEFAULT_ATOL, ExporterConfig, is_set
from onnxproof.compat.tasks_manager import task_of_object
from onnxproof.core.case import Case
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import scratch_folder
from onnxproof.core.options import LoadOptions
from onnxproof.core.report import Check, Finding, original_record
from onnxproof.core.signature import Output, Signature
from onnxproof.core.text import silent
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.processes.hosts import ThisProcess
from onnxproof.sources.network import PYTORCH, Network
from onnxproof.sources.opening import OpenNetwork
from onnxproof.sources.original import Original
from onnxproof.targets.discovery import find_bundle
from onnxproof.verifier.check import LiveBaseline, Suites, check_bundle
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.verdict import failed_before_running
from onnxproof.workflows.reporting import make_report

PathLike = str | os.PathLike[str]


def validate_model_outputs(
    config: ExporterConfig,
    reference_model: Any,
    onnx_model_path: PathLike | None = None,
    onnx_named_outputs: Sequence[str] | None = None,
    atol: float | Mapping[str, float] | None = None,
    input_shapes: Mapping[str, int] | None = None,
    *,
    onnx_model: PathLike | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Run a PyTorch module and a graph on the config's dummy inputs, and return only if they agree.

    Each output's largest absolute difference is held to the config's tolerance for that output, else to `atol`, else
    to the config's general one.

    Args:
        config: Makes the inputs, and says which inputs and outputs the graph must have.
        reference_model: The module. A copy runs, in eval mode and float32.
        onnx_model_path: The graph's file.
        onnx_named_outputs: Outputs expected besides the config's.
        atol: A number, or a dict by task.
        input_shapes: Sizes for the generators, such as `{"batch_size": 1}`.
        onnx_model: Another name for `onnx_model_path`.
        model_kwargs: Further keywords for the module's call.

    Example:
        >>> config = onnxproof.OnnxConfig(model.config, "text-classification")
        >>> onnxproof.validate_model_outputs(config, model, "model.onnx", atol=1e-4)
    """
    require_usable(config)
    bundle = _one_graph(onnx_model_path, onnx_model)
    graph = bundle.graphs[0]
    config = with_task(config, task_of_object(reference_model))
    named = [onnx_named_outputs] if isinstance(onnx_named_outputs, str) else list(onnx_named_outputs or ())
    declared = list(config.outputs) if config._given_task or is_set(config, "outputs") or not named else named
    expected = list(dict.fromkeys([*declared, *named]))
    tolerances = Tolerances(_general_atol(config, atol))
    sample = read_arrays(DUMMY_CASE, dummy_inputs(config, input_shapes or {}, seed=0))
    checkpoint = Checkpoint(type(reference_model).__name__, "pt", "torch", config._given_task and config.task)

    def conclude(check: Check) -> None:
        make_report([check], original_record(checkpoint, None), folder=str(bundle.root)).raise_for_verdict()

    if set(taken := [port.name for port in graph.inputs]) != set(sample):
        message = f"{graph.path.name} takes {_listed(taken, 'input')}, and the config has {_listed(sample, 'input')}."
        conclude(failed_before_running([Finding(kind="input_count", message=message)]))

    from onnxproof.compat.module_original import ModuleOriginal

    original = ModuleOriginal(reference_model, sample, expected, config.values_override or {}, model_kwargs or {})
    signature = original.describe().signature
    given = [output.name for output in signature.outputs]
    # A named result may hold more than is exported, such as a pooled output. Of an unnamed one, all counts.
    if original.named_result and set(expected) <= set(given):
        given = expected
    # Where the config and the caller name one output differently, it is still one output.
    fault = _output_fault(graph, expected, max(len(declared), len(named)), "expected are")
    count = min(len(given), len(expected)) if original.named_result else len(given)
    fault = fault or _output_fault(graph, given, count, "the model gives")
    # As specified, the outputs that both sides have are judged before they are counted.
    if shared := [port.name for port in graph.outputs if port.name in given and port.name in expected]:
        tolerances = with_output_tolerances(tolerances, config, shared)
        options = CheckOptions(tolerances, cases=(Case(DUMMY_CASE, sample),), only_given_cases=True, diagnose=False)
        check = _check(original, checkpoint, bundle, replace(signature, outputs=tuple(map(Output, shared))), options)
        if fault is None or check.verdict == "fail":
            return conclude(check)
    assert fault, "with no output in common, the names or the counts differ"
    return conclude(failed_before_running([fault]))


def _one_graph(path: PathLike | None, alias: PathLike | None) -> Bundle:
    given = [each for each in (path, alias) if each is not None]
    if len(given) != 1 or not isinstance(given[0], str | os.PathLike):
        raise OnnxproofError("Give the path of the ONNX file once, as onnx_model_path or as onnx_model.")
    bundle = find_bundle(Path(given[0]).expanduser())
    if len(bundle.paths) > 1:
        raise OnnxproofError(f"{given[0]} holds several graphs. Give one file, or use onnxproof.verify for all.")
    return bundle


def _general_atol(config: ExporterConfig, atol: float | Mapping[str, float] | None) -> float:
    limits = [atol_for_task(each, config.task) for each in (atol, config.ATOL_FOR_VALIDATION)]
    return next((limit for limit in limits if limit is not None), DEFAULT_ATOL)


def _output_fault(graph: GraphFile, wanted: Sequence[str], count: int, whose: str) -> Finding | None:
    names = [port.name for port in graph.outputs]
    if sorted(names) == sorted(wanted):
        return None
    message = f"{graph.path.name} gives {_listed(names, 'output')}; {whose} {_listed(wanted, 'output')}."
    return Finding(kind="output_mismatch" if len(names) == count else "output_count", message=message)


def _listed(names: Collection[str], noun: str) -> str:
    return f"{len(names)} {noun}{'' if len(names) == 1 else 's'} ({', '.join(names)})"


def _check(
    original: Original, checkpoint: Checkpoint, bundle: Bundle, signature: Signature, options: CheckOptions
) -> Check:
    with ExitStack() as stack:
        network, scratch = Network(original, checkpoint, LoadOptions(), PYTORCH), stack.enter_context(scratch_folder())
        baseline = LiveBaseline(Suites(OpenNetwork(network, scratch, ThisProcess(original), stack), options), signature)
        return check_bundle(bundle, baseline, options.run, scratch, silent).check
