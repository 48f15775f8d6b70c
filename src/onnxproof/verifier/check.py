"""The one check that `export`, `verify` and `replay` make: a bundle against a baseline, under a rule."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onnxproof.core.graph_names import LOGITS_TO_KEEP
from onnxproof.core.options import Precision, is_judged_by_agreement
from onnxproof.core.report import Finding, Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import Progress
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate, bind_candidate
from onnxproof.graphs.generation_loop import PADS_RIGHT, require_genai_folder
from onnxproof.graphs.matching import GivenNames
from onnxproof.processes.messages import reported_as
from onnxproof.runtimes.registry import RunOptions, choose_runtimes
from onnxproof.sources.opening import OpenNetwork
from onnxproof.verifier.audit.review import Review
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.checked import Checked, run_cases
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.verdict import failed_before_running


class Baseline(Protocol):
    """What a bundle is held against: a running original, or saved cases."""

    def bind(self, bundle: Bundle, names: GivenNames) -> Candidate: ...

    def suite(self, signature: Signature) -> Suite:
        """The cases for a signature that `bind` has narrowed."""
        ...

    def rule(self, suite: Suite) -> AnyRule: ...

    def start_audit(self, candidate: Candidate) -> Callable[[Checked, Progress], Checked]:
        """What adds the audit to the check, once its cases have run. It needs the original's weights."""
        ...


def unreadable(bundle: Bundle) -> Checked:
    finding = Finding(kind="invalid_graph", message=str(bundle.fault))
    return Checked(failed_before_running([finding], bundle.notes), bundle)


def check_bundle(bundle: Bundle, baseline: Baseline, options: RunOptions, spool: Path, progress: Progress) -> Checked:
    if bundle.fault:
        return unreadable(bundle)
    candidate = baseline.bind(bundle, options.names)
    if not candidate.runnable:
        return Checked(failed_before_running(candidate.findings, candidate.notes), bundle)
    runtimes = choose_runtimes(options)
    if any(each.generates for each in runtimes):
        require_genai_folder(candidate.programs[0])
        candidate.leave_out_left_padding(PADS_RIGHT)
    with ExitStack() as stack:
        runs = [stack.enter_context(CandidateRuns(each, candidate, spool)) for each in runtimes]
        runs[0].preload(candidate.programs[0])
        suite = baseline.suite(candidate.signature)
        rule = baseline.rule(suite)
        audited = baseline.start_audit(candidate)
        checked = run_cases(candidate, suite, rule, runs, progress)
    return audited(checked, progress)


class Suites:
    """The suite of one original. It is kept, with the original's results, for as long as the signature stays."""

    def __init__(self, network: OpenNetwork, options: CheckOptions) -> None:
        self.network, self.options = network, options
        self.latest: GeneratedSuite | None = None
        options.tolerances.check_names([output.name for output in network.description.signature.outputs])

    def start(self, signature: Signature) -> GeneratedSuite:
        """Set the original to work, without waiting for it."""
        if self.latest is None or self.latest.signature != signature:
            with reported_as(f"Running {self.network.source}"):
                self.latest = GeneratedSuite(self.network, signature, self.options)
        return self.latest


@dataclass(frozen=True)
class LiveBaseline:
    """An original, the signature that its graphs must have, and the precision that they are held to."""

    suites: Suites
    signature: Signature
    precision: Precision = "fp32"

    def bind(self, bundle: Bundle, names: GivenNames) -> Candidate:
        candidate = bind_candidate(bundle, self.signature, names)
        taken = {value.name for graph in bundle.graphs for value in graph.model.graph.input}
        for name in (name for name in self.suites.network.description.default_inputs if name != LOGITS_TO_KEEP):
            if name in taken:
                candidate.untested.append(Untested(what=f"{name} other than its default", why="no case gives it"))
            else:
                why = "it is gone: the graph does not take it, and agrees only with the original's default"
                candidate.untested.append(Untested(what=f"the input {name}", why=why))
        return candidate

    def suite(self, signature: Signature) -> GeneratedSuite:
        return self.suites.start(signature)

    def rule(self, suite: Suite) -> AnyRule:
        if not is_judged_by_agreement(self.precision):
            return NoiseRule.of(self.precision)
        with reported_as(f"Running {self.suites.network.source}"):
            return self.suite(suite.signature).agreement_rule(self.precision)

    def start_audit(self, candidate: Candidate) -> Callable[[Checked, Progress], Checked]:
        return Review(candidate, self.suite(candidate.signature), self.suites.network.network.checkpoint).added_to
