"""Saved cases, standing in for the original and for its suite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from onnxproof.comparison.container_files import as_declared
from onnxproof.comparison.ties import Ties
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Array, Case
from onnxproof.core.options import Precision
from onnxproof.core.report import OriginalRecord
from onnxproof.core.signature import Output, Signature
from onnxproof.core.text import Progress
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.matching import GivenNames
from onnxproof.processes.spool import Spooled
from onnxproof.saved_cases.manifest import read_tensor
from onnxproof.verifier.checked import Checked
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE, Expectations, RejectedError
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.suite import Suite


@dataclass(frozen=True)
class Recorded:
    """What the original made of one case. `types` are a graph's own, and the other fields as in the manifest."""

    outputs: Sequence[Mapping[str, Path]]
    limits: Mapping[str, Sequence[float]] = field(default_factory=dict)
    needs: Sequence[str] = ()
    rejection: str | None = None
    ties: Ties | None = None
    types: Mapping[str, onnx.TypeProto] = field(default_factory=dict)

    def read(self, name: str, path: Path) -> Array:
        return as_declared(read_tensor(path), self.types.get(name, onnx.TypeProto()))


class SavedExpectations(Expectations):
    """The original's saved results, of which one case's are held at a time. The limits are `multiple` times a noise."""

    def __init__(
        self,
        signature: Signature,
        recorded: Mapping[str, Recorded],
        least_limits: Mapping[str, float],
        multiple: float = NOISE_MULTIPLE,
    ) -> None:
        self._multiple = multiple
        self.signature, self._recorded, self._least_limits = signature, recorded, least_limits
        self._held: dict[str, Spooled] = {}

    def result(self, case: Case) -> Spooled:
        recorded = self._recorded[case.name]
        if recorded.rejection is not None:
            raise RejectedError(recorded.rejection)
        if case.name not in self._held:
            steps = ({name: recorded.read(name, path) for name, path in step.items()} for step in recorded.outputs)
            self._held = {case.name: Spooled(tuple(dict(step) for step in steps))}
        return self._held[case.name]

    def noise_floor(self, output: Output, bits: int) -> float:
        limit = self._least_limits.get(output.name)
        return FLOAT32_EPSILON if limit is None else limit / self._multiple

    def noise_estimates(self, case: Case, output: Output, bits: int) -> Iterator[float]:
        limits = self._recorded[case.name].limits.get(output.name, ())
        yield from [limit / self._multiple for limit in limits] or [self.noise_floor(output, bits)]

    def ties(self, case: Case) -> Ties | None:
        return self._recorded[case.name].ties

    def needs(self, case: Case, name: str) -> bool:
        return name in self._recorded[case.name].needs


class SavedFolder(ABC):
    """A folder of cases, as the baseline of a check. `graph_names` are those of the files that it was saved for."""

    network = variant = ""
    graph_names: Set[str] = frozenset()
    precision: Precision = "fp32"
    model: OriginalRecord

    def __init__(self, folder: Path) -> None:
        self.folder, self._given = folder, Tolerances()

    def override(self, given: Tolerances) -> None:
        """Let the user's tolerances replace the saved limits of the outputs that they cover."""
        self._given = given

    def named_bundle(self) -> Bundle | None:
        """The graphs that the cases were saved for, if they can be found."""
        return None

    def bundle_in(self, folder: Path) -> Bundle | None:
        """Files of the same names in another export's folder, if it has them."""
        return None

    @abstractmethod
    def bind(self, bundle: Bundle, names: GivenNames) -> Candidate: ...

    @abstractmethod
    def suite(self, signature: Signature) -> Suite: ...

    def rule(self, suite: Suite) -> AnyRule:
        return NoiseRule()

    def start_audit(self, candidate: Candidate) -> Callable[[Checked, Progress], Checked]:
        """Cases are saved without the original's weights."""
        return lambda checked, progress: checked

    def _tolerances(self, saved: Mapping[str, tuple[float, float]], signature: Signature) -> Tolerances:
        names = [output.name for output in signature.outputs]
        pairs = {name: pair for name in names if (pair := self._given.for_output(name) or saved.get(name))}
        atol, rtol = ({name: pair[index] for name, pair in pairs.items()} for index in (0, 1))
        return Tolerances(atol_by_output=atol, rtol_by_output=rtol)
