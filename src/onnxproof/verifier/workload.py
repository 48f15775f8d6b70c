"""What a verification needs of its cases, whether they were just made or were saved earlier."""

from typing import Protocol

from onnxproof.core.case import Case
from onnxproof.core.report import Untested
from onnxproof.core.signature import Signature
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.verifier.reference import Expectations
from onnxproof.verifier.settings import CheckOptions


class Workload(Protocol):
    """`repetition` has the same input as `repeated`, and comes after it in `cases`."""

    signature: Signature
    options: CheckOptions
    budget: float
    cases: list[Case]
    essential: list[Case]
    repeated: Case
    repetition: Case
    required: set[str]
    may_be_rejected: set[str]
    notes: list[str]

    @property
    def reference(self) -> Expectations: ...

    @property
    def untested(self) -> list[Untested]: ...

    def add_suspects(self, graphs: list[GraphFile]) -> None: ...
