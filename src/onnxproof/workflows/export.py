"""Export: detect, load, trace beside the reference, write, verify, and publish."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from onnxproof.cases.probes import USUAL
from onnxproof.core import graph_names as names
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import ExportOptions, LoadOptions
from onnxproof.core.progress import Progress
from onnxproof.core.report import ExportRecord, FileRecord, Report, Untested
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import WITH_PAST
from onnxproof.exporter.request import Request, load_tracer, trace_part, write_part
from onnxproof.runtimes.layout import find_layout
from onnxproof.sources.original import complete_side_files, random_weights_error
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.tally import Outcome
from onnxproof.workflows.checking import Checker
from onnxproof.workflows.originals import OpenOriginal, explained, obtain, open_original
from onnxproof.workflows.publishing import Destination, files_in
from onnxproof.workflows.reporting import file_records, make_report, recorded_options
from onnxproof.workflows.side_files import copy_side_files, declare_external_data

_UNVERIFIED = Outcome(
    "unverified", "The export was not verified.", untested=(Untested(what="everything", why="--no-verify was given"),)
)


class _TraceError(OnnxproofError):
    """The model's code cannot be captured or translated as it was asked."""


@dataclass(frozen=True)
class _Attempt:
    outcome: Outcome
    record: ExportRecord
    files: tuple[FileRecord, ...]


def export_model(
    model: object, output: Path, options: ExportOptions, load: LoadOptions, check: CheckOptions, progress: Progress
) -> Report:
    """Returns whatever the verdict."""
    _refuse_contradictions(load, options)
    graph_folder = names.HUB_GRAPH_FOLDER if options.layout == "hub" else ""
    with Destination(output, options.overwrite) as destination:
        destination.require_no_conflict(graph_folder)
        checkpoint = obtain(model, load, progress)
        destination.require_room(_weights_size(checkpoint))
        copy_side_files(checkpoint, destination.staging)
        destination.require_no_conflict(graph_folder)
        progress("Loading the model")
        with open_original(model, checkpoint, load) as original:
            export = _Export(
                original, destination.staging, destination.staging / graph_folder, options, check, progress
            )
            with explained("Writing the side files"):
                original.reference.call(complete_side_files, destination.staging)
            destination.require_no_conflict(graph_folder)
            attempt = export.run(_signature_asked(original.description.signature, load, options))
            recorded = recorded_options(check, export.checker.suite)
        reference = original.description.reference
        fields = {"files": attempt.files, "export": attempt.record, "options": recorded}
        return destination.publish(make_report(attempt.outcome, checkpoint, reference, **fields))


def _refuse_contradictions(load: LoadOptions, options: ExportOptions) -> None:
    if str(load.task).endswith(WITH_PAST) and (options.monolith or not options.dynamic_axes):
        flag = "--monolith" if options.monolith else "--no-dynamic-axes"
        raise OnnxproofError(
            f"{flag} gives a graph without a cache, and the task {load.task} asks for one. Drop either."
        )


def _weights_size(checkpoint: Checkpoint) -> int:
    return sum((checkpoint.folder / name).stat().st_size for name in checkpoint.weights) if checkpoint.folder else 0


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


class _Export:
    def __init__(
        self,
        original: OpenOriginal,
        root: Path,
        graphs: Path,
        options: ExportOptions,
        check: CheckOptions,
        progress: Progress,
    ) -> None:
        self._original, self._root, self._graphs = original, root, graphs
        self._options, self._progress = options, progress
        self._tracers = [original.new_host()]
        self._tracers[0].submit(load_tracer)
        self.checker = Checker(original, check, progress)

    def run(self, signature: Signature) -> _Attempt:
        """Picture sizes are free only where the model's code allows it: it may branch on them."""
        sides = [name for name, axis in signature.dynamic_axes.items() if axis.kind == "side"]
        if not sides:
            return self._by_the_best_route(signature)
        try:
            attempt = self._by_the_best_route(signature)
            if attempt.outcome.verdict != "fail" or not _depends_on_size(attempt.outcome):
                return attempt
            reason = attempt.outcome.reason
        except _TraceError as error:
            reason = str(error)
        sizes = {name: signature.native_sizes[name] for name in sides}
        attempt = self._by_the_best_route(signature.with_fixed(sizes))
        size = " x ".join(map(str, sizes.values()))
        note = f"The picture size is fixed at {size}, since the model cannot be exported for free sizes. {reason}"
        return replace(attempt, outcome=replace(attempt.outcome, notes=(note, *attempt.outcome.notes)))

    def _by_the_best_route(self, signature: Signature) -> _Attempt:
        """Layers are repeated only where a verification follows, and only a full trace may be reported as a failure."""
        options = self._options
        request = Request(
            signature, options.opset, options.monolith, full_trace=options.full_trace or not options.verify
        )
        attempt = self._attempt(request)
        if attempt.outcome.verdict != "fail" or not attempt.record.repeated:
            return attempt
        note = f"All layers were traced, since the graph with repeated layers failed: {attempt.outcome.reason}"
        attempt = self._attempt(replace(request, full_trace=True))
        return replace(attempt, outcome=replace(attempt.outcome, notes=(*attempt.outcome.notes, note)))

    def _attempt(self, request: Request) -> _Attempt:
        self._progress("Tracing")
        source, signature = self._original.checkpoint.source, request.signature
        while len(self._tracers) < len(request.parts):
            self._tracers.append(self._original.new_host())
        jobs = list(zip(self._tracers, request.parts, strict=False))
        if self._original.runs_here and self._options.verify:  # tracing sets flags of the whole process
            self.checker.prepare(signature)
        tracing = [tracer.submit(trace_part, request, part) for tracer, part in jobs]
        if self._options.verify:
            self.checker.prepare(signature)
        advice = "Its code may branch on data, which torch.export cannot follow; --verbose shows the whole error."
        with explained(f"Exporting {source}", advice, _TraceError):
            traced = [future.result() for future in tracing]
        self._progress("Writing")
        with explained(f"Writing the export of {source}"):
            writing = [
                tracer.submit(write_part, part, each, self._graphs)
                for (tracer, part), each in zip(jobs, traced, strict=True)
            ]
            written = set().union(*(future.result() for future in writing))
        if random := sorted(written.intersection(self._original.description.unloaded)):
            raise random_weights_error(source, signature.task, random)
        if self._options.layout == "hub":
            declare_external_data(self._root)
        with ThreadPoolExecutor(1) as background:
            hashed = background.submit(file_records, self._root, files_in(self._root))
            outcome = self.checker.check(find_layout(self._root), signature) if self._options.verify else _UNVERIFIED
        repeated = tuple(stack for each in traced for stack in each.repeated)
        record = ExportRecord(
            route="repeated_layers" if repeated else "full_trace",
            repeated=repeated,
            opset=request.opset,
            dynamic_axes=tuple(signature.dynamic_axes),
        )
        notes = (*outcome.notes, *(each.note for each in traced if each.note))
        return _Attempt(replace(outcome, notes=notes), record, hashed.result())


def _depends_on_size(outcome: Outcome) -> bool:
    """A graph that is right at the traced size and wrong at others."""
    return (
        any(case.name == USUAL and case.status == "agreed" for case in outcome.cases)
        or outcome.findings[0].kind == "frozen_axis"
    )
