"""Tries further cases on the graph that failed, within a budget of work."""

from dataclasses import dataclass, field

from onnxproof.core.case import Case
from onnxproof.core.report import CaseResult, Finding
from onnxproof.graphs.program import Program
from onnxproof.processes.messages import LimitError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.judge import Judge
from onnxproof.verifier.reference import RejectedError
from onnxproof.verifier.rules.rule import Judgement

_MOST_TRIALS = 80


class BudgetSpentError(Exception):
    """Diagnosis stops here, and reports what it has."""


@dataclass
class Trials:
    """`work_left` starts as the work of the verification itself. `failures` holds the cases that showed `finding`."""

    suite: GeneratedSuite
    judge: Judge
    runs: CandidateRuns
    program: Program
    finding: Finding
    work_left: float
    failures: dict[str, CaseResult] = field(default_factory=dict)
    _outcomes: dict[str, bool | None] = field(default_factory=dict)

    def fails(self, case: Case) -> bool | None:
        """True if it fails for the same reason, False if it agrees, and None if it shows neither."""
        if case.name not in self._outcomes:
            if self.suite.signature.work_of(case) > self.work_left or len(self._outcomes) >= _MOST_TRIALS:
                raise BudgetSpentError
            self.work_left -= self.suite.signature.work_of(case)
            self._outcomes[case.name] = self._try(case)
        return self._outcomes[case.name]

    def agrees(self, case: Case, actual: Spooled) -> bool:
        """Whether outputs that were computed in another way agree with the original's."""
        return all(each.measurement and not each.finding for each in self._judgements(case, actual))

    def _judgements(self, case: Case, actual: Spooled) -> list[Judgement]:
        place = self.program.name, self.runs.runtime.name
        return [self.judge.judge(case, output, *place, actual) for output in self.suite.signature.outputs]

    def _try(self, case: Case) -> bool | None:
        self.suite.reference.start([case])
        actual = self.runs.run_one(self.program, case)
        try:
            self.suite.reference.result(case)
        except RejectedError:
            return None
        if isinstance(actual, LimitError):
            return None
        if isinstance(actual, WorkError):
            judgements = [Judgement(finding=Finding(kind="crash", message=str(actual), case=case.name))]
        else:
            judgements = self._judgements(case, actual)
            actual.discard()
        same = next(
            (each.finding for each in judgements if each.finding and each.finding.kind == self.finding.kind), None
        )
        if same is None:
            return None if any(each.finding or each.doubt for each in judgements) else False
        result = CaseResult(
            name=case.name,
            shapes=case.shapes,
            steps=case.steps,
            status="crashed" if same.kind == "crash" else "differed",
            detail=same.message,
            measurements=tuple(each.measurement for each in judgements if each.measurement),
        )
        self.failures[case.name] = result
        return True
