"""Adds the weight audit, and a quantised graph's float twin, to a check."""

import shutil

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.options import is_judged_by_agreement
from onnxproof.core.report import Obstacle, Untested
from onnxproof.core.text import Progress
from onnxproof.graphs.candidate import Candidate, bind_candidate
from onnxproof.graphs.inspection import stored_precision
from onnxproof.processes.messages import LimitError, WorkError
from onnxproof.runtimes.registry import DEFAULT_RUNTIME
from onnxproof.sources.opening import precision_of_original
from onnxproof.verifier.audit.auditor import Auditor
from onnxproof.verifier.audit.twin import precision_of_twin
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.checked import FAULTS_OF_VALUE, Checked, run_cases
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.rules.agreement import GENERATED_VALUES
from onnxproof.verifier.rules.noise import NoiseRule


class Review:
    """It begins before the check's cases run, and is added to their result."""

    def __init__(self, candidate: Candidate, suite: GeneratedSuite, original: Checkpoint) -> None:
        self._auditor, self._suite, self._original = Auditor(candidate, suite), suite, original

    def added_to(self, checked: Checked, progress: Progress) -> Checked:
        precision, suite = checked.check.precision, self._suite
        is_quantised = is_judged_by_agreement(precision) and self._auditor.is_quantised
        progress("Auditing the weights")
        try:
            if is_quantised:
                checked = self._with_twin(checked, progress)
            audited = self._auditor.conclude(
                twin_agrees=bool(checked.twin and _agrees_somewhere(checked.twin)),
                has_failed=any(not is_quantised or x.in_twin or x.kind != "tolerance" for x in checked.check.findings),
                is_lenient=all(suite.tolerances.for_output(each.name) for each in suite.signature.outputs)
                or precision not in ("fp32", stored_precision(checked.bundle.graphs).precision),
            )
        except LimitError as error:
            reason = f"The weight audit was cut short: {error}. {error.advice}"
            return checked.amended(obstacles=[(error.resource, reason)])
        except WorkError as error:
            why = f"they cannot be read: {error.summary}"
            obstacles: list[tuple[Obstacle, str]] = [("evidence", f"The weights were not audited, since {why}")]
            return checked.with_untested(Untested(what="the weights", why=why)).amended((), obstacles * is_quantised)
        return checked.amended(audited.findings).updated(weights=audited.record).with_untested(*audited.untested)

    def _with_twin(self, checked: Checked, progress: Progress) -> Checked:
        """The check with that of its float twin, or with why there is none."""
        if any(each.kind not in FAULTS_OF_VALUE for each in checked.check.findings):
            return checked
        if precision_of_original(self._original) != "fp32":
            return _without_twin(checked, "the original is not in float32")
        if why := self._auditor.why_no_twin():
            return _without_twin(checked, why)
        twin = self._run_twin(progress)
        if not twin.faults_of_value:  # only a diagnosis would need its files
            shutil.rmtree(twin.bundle.root)
        if twin.check.obstacle in ("memory", "time"):
            return checked.amended(obstacles=[(twin.check.obstacle, f"In the float twin: {twin.check.reason}")])
        if twin.faults_of_value and not _agrees_somewhere(twin) and self._auditor.is_rescaled(twin_agrees=False):
            return _without_twin(checked, "the weights were rescaled or rotated before they were quantised")
        if twin.check.verdict != "pass" and not twin.faults_of_value:
            return _without_twin(checked, f"it gave no evidence. {twin.check.reason}")
        untested = tuple(each for each in checked.check.untested if each != GENERATED_VALUES)
        return checked.updated(untested=untested).with_twin(twin)

    def _run_twin(self, progress: Progress) -> Checked:
        def as_twin(activity: str, done: int | None = None, total: int | None = None) -> None:
            progress(f"Float twin: {activity}", done, total)

        as_twin("Putting the weights back")
        suite = self._suite
        candidate = bind_candidate(self._auditor.twin(), suite.signature, suite.options.run.names)
        with CandidateRuns(DEFAULT_RUNTIME, candidate, suite.reference.spool) as runs:
            return run_cases(candidate, suite, NoiseRule.of(precision_of_twin(candidate.bundle)), [runs], as_twin)


def _agrees_somewhere(twin: Checked) -> bool:
    return any(case.status == "agreed" for case in twin.check.cases)


def _without_twin(checked: Checked, why: str) -> Checked:
    return checked.with_untested(Untested(what="the graph's float twin", why=why))
