"""The one check that `export`, `verify` and `replay` make: a bundle against a baseline, under a rule."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from onnxproof.core.case import Case
from onnxproof.core.report import Check, Finding
from onnxproof.core.signature import Signature
from onnxproof.core.text import Progress
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.matching import GivenNames
from onnxproof.runtimes.registry import RunOptions, choose_runtimes
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.judge import AnyRule, Judge
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.verdict import failed_before_running
from onnxproof.verifier.verification import Verification


class Baseline(Protocol):
    """What a bundle is held against: a running original, or saved cases."""

    def bind(self, bundle: Bundle, names: GivenNames) -> Candidate: ...

    def suite(self, signature: Signature) -> Suite:
        """The cases for a signature that `bind` has narrowed."""
        ...

    def rule(self, suite: Suite) -> AnyRule: ...


@dataclass(frozen=True)
class Ran:
    """What the cases of a check ran on, and were judged by."""

    candidate: Candidate
    suite: Suite
    judge: Judge
    cases: Sequence[Case]


@dataclass(frozen=True)
class Checked:
    """A check, with what a remedy, a diagnosis or saving its cases needs. `ran` is None if no case could run."""

    check: Check
    bundle: Bundle
    ran: Ran | None = None

    def updated(self, **fields: Any) -> "Checked":
        return replace(self, check=self.check.model_copy(update=fields))

    def noted(self, *notes: str) -> "Checked":
        return self.updated(notes=(*self.check.notes, *notes))


def unreadable(bundle: Bundle) -> Checked:
    finding = Finding(kind="invalid_graph", message=str(bundle.fault))
    return Checked(failed_before_running([finding], bundle.notes), bundle)


def check_bundle(bundle: Bundle, baseline: Baseline, options: RunOptions, spool: Path, progress: Progress) -> Checked:
    if bundle.fault:
        return unreadable(bundle)
    candidate = baseline.bind(bundle, options.names)
    if not candidate.runnable:
        return Checked(failed_before_running(candidate.findings, candidate.notes), bundle)
    with ExitStack() as stack:
        runs = [stack.enter_context(CandidateRuns(each, candidate, spool)) for each in choose_runtimes(options)]
        runs[0].preload(candidate.programs[0])
        suite = baseline.suite(candidate.signature)
        rule = baseline.rule(suite)
        judge = Judge(rule, suite.expected, suite.tolerances)
        verification = Verification(suite, candidate, judge, runs, progress)
        checked = Checked(verification.run(), bundle, Ran(candidate, suite, judge, verification.cases))
    return checked.updated(precision=rule.precision, rule=rule.name, bytes=bundle.bytes)
