"""The verification stage, which `export` and `verify` share."""

from contextlib import ExitStack
from dataclasses import replace

from onnxproof.core.errors import GraphError
from onnxproof.core.precision import Precision
from onnxproof.core.progress import Progress
from onnxproof.core.report import ERRORS, Finding, Untested
from onnxproof.core.signature import Signature
from onnxproof.diagnosis.diagnose import Failure, RunCaptured, diagnose
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.layout import Layout
from onnxproof.runtimes.registry import choose_runtimes
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.reduced import verify_reduced
from onnxproof.verifier.reference import Reference
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.tally import Outcome
from onnxproof.verifier.verification import Verification
from onnxproof.workflows.originals import OpenOriginal, explained


class Checker:
    """Holds graphs against one original. The original's results are kept for as long as the signature stays."""

    def __init__(self, original: OpenOriginal, options: CheckOptions, progress: Progress) -> None:
        self._original, self._options, self._progress = original, options, progress
        self.suite: Suite | None = None
        self.names = options.run.names
        self.asked: tuple[Layout, Signature] | None = None  # of the last check
        options.tolerances.check_names([output.name for output in original.description.signature.outputs])

    def prepare(self, signature: Signature) -> Suite:
        """Set the original to work, without waiting for it."""
        if self.suite is None or self.suite.signature != signature:
            with explained(f"Running {self._original.checkpoint.source}"):
                self.suite = Suite(
                    Reference(self._original.reference, signature, self._original.scratch), self._options
                )
        return self.suite

    def check(
        self,
        layout: Layout,
        signature: Signature,
        final: bool = True,
        run_captured: RunCaptured | None = None,
        precision: Precision = "fp32",
    ) -> Outcome:
        """Only a `final` failure is diagnosed: another is followed by a second attempt. Diagnosis needs float32."""
        self.asked = layout, signature
        try:
            graphs = [read_graph(path) for path in layout.paths]
        except GraphError as error:
            return invalid(error)
        candidate = bind_candidate(layout, graphs, signature, self._options.run.names)
        if not candidate.runnable:
            return replace(failed_before_running(candidate.findings), notes=tuple(candidate.notes))
        with ExitStack() as stack:
            runs = [
                stack.enter_context(CandidateRuns(runtime, candidate.signature.decoding, self._original.scratch))
                for runtime in choose_runtimes(self._options.run)
            ]
            runs[0].preload(candidate.routes[0])
            suite = self.prepare(candidate.signature)
            if precision == "fp32":
                verification = Verification(suite, candidate, runs, self._progress)
                outcome = verification.run()
                if outcome.verdict == "fail" and final and self._options.diagnose:
                    outcome = diagnose(
                        Failure(outcome, suite, candidate, verification.judge, runs, run_captured), self._progress
                    )
            else:
                outcome = verify_reduced(suite, candidate, runs, precision, self._progress)
        known = self._original.description
        return replace(outcome, notes=(*known.notes, *outcome.notes), untested=(*known.untested, *outcome.untested))


def invalid(error: GraphError) -> Outcome:
    return failed_before_running([Finding(kind="invalid_graph", message=str(error))])


def failed_before_running(findings: list[Finding]) -> Outcome:
    ordered = sorted(findings, key=lambda finding: list(ERRORS).index(finding.kind))
    untested = Untested(what="every case", why="the graph cannot be run as the original is")
    return Outcome("fail", ordered[0].message, tuple(ordered), untested=(untested,))
