"""Makes the variants of verified float32 graphs, and checks each under its own rule."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import files_in
from onnxproof.core.options import ExportOptions
from onnxproof.core.precision import Precision, Variant, is_judged_by_agreement
from onnxproof.core.progress import Progress
from onnxproof.core.report import VariantResult, Verdict
from onnxproof.core.signature import Signature
from onnxproof.graphs.candidate import Candidate, bind_candidate
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.latency import median_milliseconds
from onnxproof.graphs.layout import Chain, Layout, find_layout
from onnxproof.graphs.pipeline import Pipeline
from onnxproof.graphs.stored_precision import stored_precision
from onnxproof.passes.rewriting import rewrite
from onnxproof.passes.table import PASSES
from onnxproof.processes.hosts import Child
from onnxproof.runtimes.half_types import require_type_runs
from onnxproof.runtimes.registry import choose_runtimes
from onnxproof.targets.hub import complete_for_transformers_js
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.tally import Outcome
from onnxproof.workflows.attempts import Attempt
from onnxproof.workflows.checking import Checker
from onnxproof.workflows.originals import explained
from onnxproof.workflows.overflows import peaks_on_cases
from onnxproof.workflows.reporting import file_records

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "unverified", "pass")


def require_variants_possible(options: ExportOptions, check: CheckOptions) -> None:
    variants = options.variants
    check.limits.require_use([each.precision for each in variants if options.verify])
    if check.save_cases and options.layout != "hub" and any(each.precision != "fp32" for each in variants):
        raise OnnxproofError(
            f"--save-cases saves float32 limits, which do not suit the {variants[0].name} graph. "
            "Drop it, or add --layout hub, which keeps the float32 graph."
        )
    for variant in variants:
        require_type_runs(Variant(dtype=variant.dtype).precision, check.run)


class Variants:
    """The variants of the float32 graphs that `checker` has verified in `root`."""

    def __init__(
        self, checker: Checker, root: Path, scratch: Path, options: ExportOptions, check: CheckOptions, tell: Progress
    ) -> None:
        self._checker, self._root, self._scratch = checker, root, scratch
        self._options, self._check, self._progress = options, check, tell

    def added_to(self, attempt: Attempt) -> Attempt:
        base, signature = attempt.outcome, attempt.signature
        if base.verdict not in ("pass", "unverified"):
            note = "No variant was made, since the float32 graph did not pass."
            return replace(attempt, outcome=replace(base, notes=(*base.notes, note)))
        float32, side_by_side = find_layout(self._root), self._options.layout == "hub"
        results = [self._result("fp32", "fp32", float32, signature, base)]
        if not side_by_side:  # its files are about to be replaced
            results[0] = results[0].model_copy(update={"files": ()})
        for variant in self._options.variants:
            layout = _with_suffix(float32, variant.hub_suffix if side_by_side else "")
            notes = self._make(variant, float32, layout, signature)
            outcome = base
            if self._options.verify:
                outcome = self._checker.check(layout, signature, precision=variant.precision)
            outcome = replace(outcome, notes=(*notes, *outcome.notes))
            results.append(self._result(variant.name, variant.precision, layout, signature, outcome))
        if side_by_side:
            complete_for_transformers_js(self._root)
        return replace(attempt, outcome=_worst(base, results), files=file_records(self._root, files_in(self._root)))

    def _make(self, variant: Variant, source: Layout, target: Layout, signature: Signature) -> list[str]:
        """Returns notes."""
        self._progress(f"Making the {variant.name} graph")
        with explained(f"Making the {variant.name} graph"), Child(Path, self._scratch) as rewriter:
            for step in filter(None, astuple(variant)):
                peaks = {}
                if PASSES[step].measures_ranges:
                    candidate = _bound(source, signature)
                    peaks = peaks_on_cases(self._checker.prepare(candidate.signature), candidate)
                for before, after in zip(source.paths, target.paths, strict=True):
                    rewriter.call(rewrite, step, before, after, peaks.get(before, {}))
                source = target
        stored = stored_precision([read_graph(path) for path in target.paths]).precision
        if variant.precision in ("fp32", "approximate", stored):
            return []
        return [f"Most weights are still {stored}, so onnxproof verify needs --precision {variant.precision}."]

    def _result(
        self, name: str, precision: Precision, layout: Layout, signature: Signature, outcome: Outcome
    ) -> VariantResult:
        graphs = [read_graph(path) for path in layout.paths]
        files = [path for graph in graphs for path in (graph.path, *graph.data_files)]
        return VariantResult(
            name=name,
            verdict=outcome.verdict,
            reason=outcome.reason,
            precision=precision,
            rule="agreement" if is_judged_by_agreement(precision) else "calibrated",
            files=tuple(path.relative_to(self._root).as_posix() for path in files),
            bytes=sum(path.stat().st_size for path in files),
            latency_ms=self._latency(layout, signature) if outcome.verdict == "pass" else None,
            findings=outcome.findings,
            agreement=outcome.agreement,
            untested=outcome.untested,
            notes=outcome.notes,
            cases=outcome.cases,
        )

    def _latency(self, layout: Layout, signature: Signature) -> float:
        """Of the usual shape on the first runtime, while nothing else of ours runs."""
        self._progress("Timing")
        candidate = _bound(layout, signature)
        suite, runtime = self._checker.prepare(candidate.signature), choose_runtimes(self._check.run)[0]
        case = replace(next(filter(suite.reference.accepts, suite.essential)), fresh=True)
        with explained("Timing the graph"), Child(Pipeline, signature.decoding, runtime.open) as child:
            return child.call(median_milliseconds, candidate.routes[0], case)


def _bound(layout: Layout, signature: Signature) -> Candidate:
    return bind_candidate(layout, [read_graph(path) for path in layout.paths], signature)


def _with_suffix(layout: Layout, suffix: str) -> Layout:
    def renamed(path: Path) -> Path:
        return path.with_stem(path.stem + suffix)

    chains = tuple(
        Chain(renamed(each.first), each.later and renamed(each.later), each.encoder and renamed(each.encoder))
        for each in layout.chains
    )
    return Layout(layout.root, chains)


def _worst(base: Outcome, results: Sequence[VariantResult]) -> Outcome:
    """The cases stay those of the float32 graph. What a variant adds to the rest carries its name."""
    variants = results[1:]
    worst = min(variants, key=lambda each: _WORST_FIRST.index(each.verdict))
    reason = base.reason
    if worst.verdict == "pass":
        reason = (
            f"The float32 graph and each variant ({', '.join(each.name for each in variants)}) agree with the original."
        )
    elif worst.verdict != "unverified":
        reason = f"The float32 graph passes, and {worst.name} does not. {worst.reason}"
    findings = tuple(
        finding.model_copy(update={"message": f"{each.name}: {finding.message}"})
        for each in variants
        for finding in each.findings
    )
    untested = [
        entry.model_copy(update={"what": f"{each.name}: {entry.what}"})
        for each in variants
        for entry in each.untested
        if entry not in base.untested
    ]
    notes = [f"{each.name}: {note}" for each in variants for note in each.notes if note not in base.notes]
    return replace(
        base,
        verdict=worst.verdict,
        reason=reason,
        findings=findings,
        untested=(*base.untested, *untested),
        notes=(*base.notes, *notes),
        variants=tuple(results),
    )
