"""A check together with what it ran on, and running the cases for one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxproof.core.case import Case
from onnxproof.core.report import Check, Finding, FloatTwin, Obstacle, Untested
from onnxproof.core.text import Progress
from onnxproof.graphs.browser_stepper import KEPT_OFF_GPU
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.judge import AnyRule, Judge
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.verdict import amended
from onnxproof.verifier.verification import Verification

_IN_TWIN = "Even with the original's weights and no quantisation, "
FAULTS_OF_VALUE = ("tolerance", "output_mismatch", "not_finite")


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
    twin: "Checked | None" = None

    def updated(self, **fields: Any) -> "Checked":
        return replace(self, check=self.check.model_copy(update=fields))

    def noted(self, *notes: str) -> "Checked":
        return self.updated(notes=(*self.check.notes, *notes))

    def with_twin(self, twin: "Checked") -> "Checked":
        """The check with its float twin's faults as its own, in place of any that it took over before."""
        hoisted = [
            each.model_copy(update={"message": _IN_TWIN + each.message, "in_twin": True})
            for each in twin.faults_of_value
        ]
        own = tuple(each for each in self.check.findings if not each.in_twin)
        record = FloatTwin(verdict=twin.check.verdict, precision=twin.check.precision, cases=twin.check.cases)
        return replace(self, twin=twin).updated(findings=own, twin=record).amended(hoisted)

    @property
    def faults_of_value(self) -> list[Finding]:
        """All that a twin can show. Where the graph itself runs, a twin that does not was only made wrongly."""
        of_twin_alone = {long.name for _, long in self.ran.suite.first_layers} if self.ran else set()
        found = (each for each in self.check.findings if each.case and not each.graph)
        return [each for each in found if each.kind in FAULTS_OF_VALUE or each.case in of_twin_alone]

    def with_untested(self, *untested: Untested) -> "Checked":
        return self.updated(untested=(*self.check.untested, *untested))

    def amended(self, findings: Sequence[Finding] = (), obstacles: Sequence[tuple[Obstacle, str]] = ()) -> "Checked":
        return replace(self, check=amended(self.check, findings, obstacles))


def run_cases(
    candidate: Candidate, suite: Suite, rule: AnyRule, runs: Sequence[CandidateRuns], progress: Progress
) -> Checked:
    judge = Judge(rule, suite.expected, suite.tolerances)
    verification = Verification(suite, candidate, judge, runs, progress)
    checked = Checked(verification.run(), candidate.bundle, Ran(candidate, suite, judge, verification.cases))
    remarks = dict.fromkeys(text for each in runs for texts in each.remarks.values() for text in texts)
    checked = checked.updated(notes=(*checked.check.notes, *remarks))
    browsers = tuple(each.browser for each in runs if each.browser)
    if any(placement.kept_off_gpu for each in browsers for placement in each.placements):
        checked = checked.with_untested(KEPT_OFF_GPU)
    return checked.updated(precision=rule.precision, rule=rule.name, bytes=candidate.bundle.bytes, browsers=browsers)
