"""Makes graphs by the quickest route that verifies: from the cache, with repeated layers, or traced in full."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

from onnxproof.cases.probes import USUAL
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import files_in
from onnxproof.core.options import ExportOptions
from onnxproof.core.progress import Progress
from onnxproof.core.report import ExportRecord, FileRecord, Untested
from onnxproof.core.signature import Signature
from onnxproof.exporters.request import (
    Request,
    convert_part,
    prepare_tracer,
    run_latest_capture,
    trace_part,
    write_converted_part,
    write_part,
)
from onnxproof.exporters.torch.files import files_of
from onnxproof.exporters.torch.graph_cache import GraphCache
from onnxproof.exporters.traced import Gap, Traced
from onnxproof.graphs.layout import find_layout
from onnxproof.graphs.routes import Route
from onnxproof.processes.hosts import ThisProcess
from onnxproof.processes.spool import Spooled
from onnxproof.sources.load import runs_on_tensorflow
from onnxproof.sources.original import random_weights_error
from onnxproof.targets.hub import complete_for_transformers_js
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.tally import Outcome
from onnxproof.workflows.checking import Checker
from onnxproof.workflows.originals import OpenOriginal, explained
from onnxproof.workflows.reporting import file_records

_UNVERIFIED = Outcome(
    "unverified", "The export was not verified.", untested=(Untested(what="everything", why="--no-verify was given"),)
)


class _TraceError(OnnxproofError):
    """The model's code cannot be captured or translated as it was asked."""


class _WriteError(OnnxproofError):
    """A graph does not fit the model's weights."""


@dataclass(frozen=True)
class Attempt:
    outcome: Outcome
    record: ExportRecord
    files: tuple[FileRecord, ...]
    signature: Signature


class Attempts:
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
        self._converts = runs_on_tensorflow(original.checkpoint)
        # Only a verification can show that a shortcut was sound.
        self._takes_shortcuts = options.verify and not options.full_trace and not self._converts
        self._cache = GraphCache.of_user() if options.cache and self._takes_shortcuts else None
        if not self._converts:
            self._fingerprint = self._tracers[0].submit(prepare_tracer, self._cache and self._cache.knows)
        self.checker = Checker(original, check, progress)

    def best(self, signature: Signature) -> Attempt:
        """Image sizes are free only where the model's code allows it: it may branch on them."""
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
        note = f"The image size is fixed at {size}, since the model cannot be exported for free sizes. {reason}"
        return _noted(attempt, note)

    def _by_the_best_route(self, signature: Signature) -> Attempt:
        """Only a full trace is ever reported as a failure."""
        request = Request(signature, self._options.opset, self._options.monolith, not self._takes_shortcuts)
        while len(self._tracers) < len(request.parts):
            self._tracers.append(self._original.new_host())
        # The original works beside the tracers. In this process it must finish first: tracing sets global flags.
        if self._options.verify:
            self.checker.prepare(signature)
        with explained("Preparing the tracer"):
            fingerprint = self._fingerprint.result() if self._cache else None
        if fingerprint and (attempt := self._from_cache(fingerprint, request)):
            return attempt
        traced = self._trace(request)
        attempt = self._write_and_check(request, traced)
        if attempt.outcome.verdict == "fail" and attempt.record.repeated:
            note = f"All layers were traced, since the graph with repeated layers failed: {attempt.outcome.reason}"
            traced = self._trace(replace(request, full_trace=True))
            attempt = _noted(self._write_and_check(request, traced), note)
        self._refuse_if_unrolled(attempt, traced)
        if self._cache and fingerprint and attempt.outcome.verdict == "pass":
            for part, each in zip(request.parts, traced, strict=True):
                self._cache.put(fingerprint, request, part, each)
        return attempt

    def _refuse_if_unrolled(self, attempt: Attempt, traced: list[Traced]) -> None:
        """A plain module's code is its user's own, and they get the failure with its diagnosis."""
        checkpoint = self._original.checkpoint
        loops = {axis: place for each in traced for axis, place in each.loops.items()}
        if loops and checkpoint.library != "torch" and _fails_only_along(attempt, loops):
            axis, place = next(iter(loops.items()))
            raise _TraceError(
                f"{checkpoint.source} loops in Python over {axis} (at {place}), so its graph is right only near "
                "the traced size. Export it with --no-dynamic-axes, and flags such as --sequence_length."
            )

    def _from_cache(self, fingerprint: str, request: Request) -> Attempt | None:
        assert self._cache
        found = [traced for part in request.parts if (traced := self._cache.get(fingerprint, request, part))]
        if len(found) < len(request.parts):
            return None
        try:
            attempt = self._write_and_check(request, found, cached=True)
        except _WriteError:
            return None
        return None if attempt.outcome.verdict == "fail" else attempt

    def _trace(self, request: Request) -> list[Traced]:
        self._progress("Tracing")
        trace = convert_part if self._converts else trace_part
        tracing = [
            tracer.submit(trace, request, part) for tracer, part in zip(self._tracers, request.parts, strict=False)
        ]
        with explained(f"Exporting {self._original.checkpoint.source}", kind=_TraceError):
            return [future.result() for future in tracing]

    def _write_and_check(self, request: Request, traced: list[Traced], cached: bool = False) -> Attempt:
        self._progress("Writing")
        signature = request.signature
        with explained(f"Writing the export of {self._original.checkpoint.source}", kind=_WriteError):
            if self._converts:
                self._tracers[0].call(write_converted_part, traced[0], self._graphs)
            else:
                self._write(request, traced)
        if self._options.layout == "hub":
            complete_for_transformers_js(self._root)
        repeated = tuple(stack for each in traced for stack in each.repeated)

        def run_captured(route: Route, case: Case) -> Spooled | None:
            return self._tracers[0].call(run_latest_capture, route, signature.decoding, case, self._original.scratch)

        with ThreadPoolExecutor(1) as background:
            hashed = background.submit(file_records, self._root, files_in(self._root))
            outcome = _UNVERIFIED
            if self._options.verify:
                captured = None if self._converts else run_captured
                outcome = self.checker.check(find_layout(self._root), signature, not (cached or repeated), captured)
        route = "cached_graph" if cached else "repeated_layers" if repeated else "full_trace"
        record = ExportRecord(
            route="tf2onnx" if self._converts else route,
            repeated=repeated,
            opset=request.opset,
            dynamic_axes=tuple(signature.dynamic_axes),
        )
        return _noted(
            Attempt(outcome, record, hashed.result(), signature), *(each.note for each in traced if each.note)
        )

    def _write(self, request: Request, traced: list[Traced]) -> None:
        parts = [ThisProcess(each).call(files_of, part) for each, part in zip(traced, request.parts, strict=True)]
        pieces = (piece for files in parts for file in files.values() for piece in file)
        weights = {piece.weight for piece in pieces if isinstance(piece, Gap)}
        if random := sorted(weights.intersection(self._original.description.unloaded)):
            raise random_weights_error(self._original.checkpoint.source, request.signature.task, random)
        writing = [
            tracer.submit(write_part, files, self._graphs) for tracer, files in zip(self._tracers, parts, strict=False)
        ]
        wait(writing)
        for future in writing:
            future.result()


def _noted(attempt: Attempt, *notes: str) -> Attempt:
    return replace(attempt, outcome=replace(attempt.outcome, notes=(*attempt.outcome.notes, *notes)))


def _depends_on_size(outcome: Outcome) -> bool:
    """A graph that is wrong at other sizes, and not at the traced one."""
    return (
        any(case.name == USUAL and case.status in ("agreed", "no_evidence") for case in outcome.cases)
        or outcome.findings[0].kind == "frozen_axis"
    )


def _fails_only_along(attempt: Attempt, axes: Collection[str]) -> bool:
    outcome, signature, usual = attempt.outcome, attempt.signature, attempt.signature.usual_sizes
    if outcome.verdict != "fail" or not _depends_on_size(outcome):
        return False
    frozen = [each.message.split() for each in outcome.findings if each.kind == "frozen_axis"]
    failed = [signature.sizes_of(case.shapes) for case in outcome.cases if case.status in ("differed", "crashed")]
    return all(any(axis in words for axis in axes) for words in frozen) and all(
        any(sizes.get(axis) != usual.get(axis) for axis in axes) for sizes in failed
    )
