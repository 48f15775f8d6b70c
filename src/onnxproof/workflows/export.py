"""Export: detect, load, trace beside the reference, write, verify, and publish."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import files_in
from onnxproof.core.options import ExportOptions, LoadOptions
from onnxproof.core.progress import Progress
from onnxproof.core.report import FAILING_CASES, Report
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import WITH_PAST
from onnxproof.detection.side_files import copy_side_files
from onnxproof.runtimes.readiness import require_ready
from onnxproof.saved_cases.folder import require_replaceable
from onnxproof.sources.original import complete_side_files
from onnxproof.sources.readable_folder import size_in_float32
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.attempts import Attempt, Attempts
from onnxproof.workflows.originals import OpenOriginal, explained, obtain, open_original
from onnxproof.workflows.pipelines import Pipeline, require_suited_layout
from onnxproof.workflows.plain_modules import is_plain, with_known_inputs, with_samples_as_cases
from onnxproof.workflows.publishing import Destination
from onnxproof.workflows.reporting import file_records, make_report, recorded_options
from onnxproof.workflows.saving import Checked, save_all, save_failing
from onnxproof.workflows.variants import Variants, require_variants_possible


def export_model(
    model: object, output: Path, options: ExportOptions, load: LoadOptions, check: CheckOptions, progress: Progress
) -> Report:
    """Returns whatever the verdict."""
    _refuse_contradictions(model, options, load, check)
    require_ready(check.run)
    require_variants_possible(options, check)
    check.given.read()
    with Destination(output, options.overwrite) as destination:
        destination.require_no_conflict(_graph_folder(options))
        if check.save_cases:
            require_replaceable(check.save_cases)
        checkpoint = obtain(model, load, progress, require=partial(require_suited_layout, options))
        destination.require_room(_weights_size(checkpoint))
        if checkpoint.library == "diffusers":
            return Pipeline(model, checkpoint, load, check, progress).export(destination, options)
        if checkpoint.library == "torch":  # its graph depends on constants and code that no fingerprint sees
            options = replace(options, cache=False)
        load = with_known_inputs(load, checkpoint, check)
        copy_side_files(checkpoint, destination.staging)
        destination.require_no_conflict(_graph_folder(options))
        progress("Loading the model")
        with open_original(model, checkpoint, load) as original:
            if checkpoint.library == "torch":
                check = with_samples_as_cases(check, original.description, one_shape=not options.dynamic_axes)
            report = _staged(original, destination, options, load, check, progress)
        return destination.publish(report)


def _staged(
    original: OpenOriginal,
    destination: Destination,
    options: ExportOptions,
    load: LoadOptions,
    check: CheckOptions,
    progress: Progress,
) -> Report:
    """Fills the staging folder with the graphs, their variants and any failing cases."""
    root, graph_folder = destination.staging, _graph_folder(options)
    attempts = Attempts(original, root, root / graph_folder, options, check, progress)
    with explained("Writing the side files"):
        original.reference.call(complete_side_files, root)
    destination.require_no_conflict(graph_folder)
    attempt = attempts.best(_signature_asked(original.description.signature, load, options))
    checker = attempts.checker
    recorded = recorded_options(check, checker.suite)
    # Saved cases are held to float32 limits, so they serve a variant only if it is that graph, optimised.
    replayable = attempt.outcome.verdict == "fail" or (
        options.layout != "hub" and all(each.precision == "fp32" for each in options.variants)
    )
    if options.variants:
        float32 = checker.asked
        attempt = Variants(checker, root, original.scratch, options, check, progress).added_to(attempt)
        checker.asked = float32
        destination.require_no_conflict(graph_folder)
    moving = root, destination.folder_for(attempt.outcome.verdict)
    checked = Checked(checker, original.checkpoint, attempt.outcome, moving)
    if check.save_cases:
        save_all(check.save_cases, {"": checked}, progress)
    if attempt.outcome.verdict == "fail" and replayable:
        attempt = _with_failing_cases(attempt, checked, root, progress)
    fields = {"files": attempt.files, "export": attempt.record, "options": recorded}
    return make_report(attempt.outcome, original.checkpoint, original.description.reference, **fields)


def _graph_folder(options: ExportOptions) -> str:
    return names.HUB_GRAPH_FOLDER if options.layout == "hub" else ""


def _with_failing_cases(attempt: Attempt, checked: Checked, root: Path, progress: Progress) -> Attempt:
    if trouble := save_failing(checked, root, progress):
        return replace(attempt, outcome=replace(attempt.outcome, notes=(*attempt.outcome.notes, trouble)))
    return replace(attempt, files=(*attempt.files, *file_records(root, files_in(root / FAILING_CASES))))


def _refuse_contradictions(model: object, options: ExportOptions, load: LoadOptions, check: CheckOptions) -> None:
    needs_files = check.given.files and is_plain(model)  # as its samples
    if check.given and not options.verify and not needs_files:
        raise OnnxproofError(
            "--inputs, --input-shapes and --val-range are for the verification, which --no-verify turns off. "
            "Drop either."
        )
    if check.save_cases and not options.verify:
        raise OnnxproofError(
            "--save-cases saves the cases of the verification, which --no-verify turns off. Drop either."
        )
    if str(load.task).endswith(WITH_PAST) and (options.monolith or not options.dynamic_axes):
        flag = "--monolith" if options.monolith else "--no-dynamic-axes"
        raise OnnxproofError(
            f"{flag} gives a graph without a cache, and the task {load.task} asks for one. Drop either."
        )


def _weights_size(checkpoint: Checkpoint) -> int:
    checkpoint = checkpoint.base or checkpoint
    return sum(size_in_float32(checkpoint.folder / name) for name in checkpoint.weights) if checkpoint.folder else 0


def _signature_asked(signature: Signature, load: LoadOptions, options: ExportOptions) -> Signature:
    """As in Optimum, an inferred task gets a cache, and a task that was named gets one only with `-with-past`."""
    asks_for_cache = str(load.task).endswith(WITH_PAST)
    if signature.decoding:
        by_default = load.task in (None, "auto") and options.dynamic_axes and not options.monolith
        signature = replace(signature, decoding=replace(signature.decoding, cached=asks_for_cache or by_default))
    elif asks_for_cache:
        raise OnnxproofError(
            f"This {signature.task} model generates nothing, so it has no cache. Use --task {signature.task}."
        )
    return signature if options.dynamic_axes else signature.with_fixed(signature.native_sizes)
