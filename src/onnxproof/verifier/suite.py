"""The cases of one check, whether they were just generated or were saved earlier."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.report import Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.graphs.candidate import Candidate
from onnxproof.processes.spool import Misdeclared
from onnxproof.runtimes.registry import Runtime
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.reference import Expectations

_MOST_NAMES_SHOWN = 8


@dataclass
class Suite:
    """`repetition` has the same input as `repeated`, and comes after it in `cases`.

    `required` names the cases that the user asked for: each must give evidence for a pass. Those in `may_be_rejected`
    count only if the original accepts them. Without a `budget`, every case runs however slow the runtime.
    `first_layers` has the long cases that only the first layers run, each after a short one like it.
    """

    expected: Expectations
    tolerances: Tolerances
    cases: list[Case]
    essential: list[Case]
    repeated: Case
    repetition: Case
    required: set[str] = field(default_factory=set)
    may_be_rejected: set[str] = field(default_factory=set)
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    budget: float | None = None
    first_layers: list[tuple[Case, Case]] = field(default_factory=list)

    @property
    def signature(self) -> Signature:
        return self.expected.signature

    def add_suspects(self, candidate: Candidate) -> None:
        """Add cases at the sizes and token ids that these graphs single out. That needs a running original."""

    def threshold_cases(self, candidate: Candidate, rule: AnyRule) -> list[Case]:
        """Cases around the values that the graphs compare their inputs with. That needs a running original."""
        return []

    def breaks_promise(self, case: Case, output: Misdeclared) -> bool:
        """Whether the graph's declaration of that output is meant to hold for such a case."""
        return True

    def cases_for(self, rule: AnyRule) -> list[Case]:
        return list(self.cases)

    def notes_for(self, rule: AnyRule) -> list[str]:
        return self.notes

    def counting(self, cases: Iterable[Case]) -> Iterator[Case]:
        """The cases that count. Lazy, so that the runtime starts while the original is still at the doubtful ones."""
        return (case for case in cases if case.name not in self.may_be_rejected or self.expected.accepts(case))

    def affordable(self, cases: list[Case], runtime: Runtime) -> tuple[list[Case], list[Untested]]:
        """Those that a slow runtime can afford. The essential and real cases and the user's own always run.

        Of the others, those that the graph singles out come first.
        """
        if runtime.slowness == 1 or self.budget is None:
            return cases, []
        cases, left = list(self.counting(cases)), self.budget / runtime.slowness
        kept = {case.name for case in (*self.essential, self.repetition)}
        kept |= self.required | {case.name for case in cases if case.real}
        for case in sorted(cases, key=lambda case: case.name not in self.may_be_rejected):
            if case.name not in kept and (work := self.signature.work_of(case)) <= left:
                kept.add(case.name)
                left -= work
        dropped = [case.name for case in cases if case.name not in kept]
        untested = Untested(
            what=f"{some_of(dropped, _MOST_NAMES_SHOWN)} on {runtime.label}",
            why="over the work budget for so slow a runtime; --thorough runs it",
        )
        return [case for case in cases if case.name in kept], [untested] if dropped else []
