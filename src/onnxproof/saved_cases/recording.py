"""Saved cases, standing in for the original and for its suite."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.report import Untested
from onnxproof.core.signature import Output, Signature
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.processes.spool import Spooled
from onnxproof.saved_cases.tensor_files import read_tensor
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE, Expectations, RejectedError
from onnxproof.verifier.settings import CheckOptions


@dataclass(frozen=True)
class Recorded:
    """What the original made of one case. The other fields are as in the manifest."""

    outputs: Sequence[Mapping[str, Path]]
    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)
    needs: Sequence[str] = ()
    rejection: str | None = None


class Recording(Expectations):
    """It holds the outputs of one case at a time."""

    def __init__(
        self, signature: Signature, recorded: Mapping[str, Recorded], least_limits: Mapping[str, float]
    ) -> None:
        self.signature, self._recorded, self._least_limits = signature, recorded, least_limits
        self._held: dict[str, Spooled] = {}

    def result(self, case: Case) -> Spooled:
        recorded = self._recorded[case.name]
        if recorded.rejection is not None:
            raise RejectedError(recorded.rejection)
        if case.name not in self._held:
            steps = ({name: read_tensor(path) for name, path in step.items()} for step in recorded.outputs)
            self._held = {case.name: Spooled(tuple(dict(step) for step in steps))}
        return self._held[case.name]

    def noise_floor(self, output: Output) -> float:
        limit = self._least_limits.get(output.name)
        return FLOAT32_EPSILON if limit is None else limit / NOISE_MULTIPLE

    def noise_estimates(self, case: Case, output: Output) -> Iterator[float]:
        limits = self._recorded[case.name].limits.get(output.name, ())
        yield from [limit / NOISE_MULTIPLE for limit in limits] or [self.noise_floor(output)]

    def needs(self, case: Case, name: str) -> bool:
        return name in self._recorded[case.name].needs


@dataclass
class RecordedSuite:
    """A Workload. Every case runs, however slow the runtime, so the budget is never used."""

    reference: Recording
    tolerances: Tolerances
    cases: list[Case]
    essential: list[Case]
    repeated: Case
    repetition: Case
    required: set[str] = field(default_factory=set)
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    may_be_rejected: set[str] = field(default_factory=set)
    budget: float = 0.0

    def __post_init__(self) -> None:
        self.signature = self.reference.signature
        self.options = CheckOptions(self.tolerances, thorough=True)

    def add_suspects(self, graphs: list[GraphFile]) -> None:
        """Without the original, nobody can say what a new case should give."""


def overridden(saved: Mapping[str, tuple[float, float]], given: Tolerances, signature: Signature) -> Tolerances:
    """What the user gives now for an output replaces both of its saved tolerances."""
    names = [output.name for output in signature.outputs]
    pairs = {name: pair for name in names if (pair := given.for_output(name) or saved.get(name))}
    atol, rtol = ({name: pair[index] for name, pair in pairs.items()} for index in (0, 1))
    return Tolerances(atol_by_output=atol, rtol_by_output=rtol)
