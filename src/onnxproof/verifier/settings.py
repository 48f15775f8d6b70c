"""What the user asked of a verification."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from onnxproof.cases.given import GivenInputs
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import PRECISIONS, AgreementLimits, Precision
from onnxproof.core.signature import Signature
from onnxproof.runtimes.registry import RunOptions


@dataclass(frozen=True)
class CheckOptions:
    """`budget` is in GFLOP. With `only_given_cases`, nothing is generated, and exactly `cases` run.

    `complete` adds the cases and tolerances that depend on the signature. The original must accept those cases.
    """

    tolerances: Tolerances = field(default_factory=Tolerances)
    seed: int = 0
    budget: float | None = None
    thorough: bool = False
    run: RunOptions = field(default_factory=RunOptions)
    given: GivenInputs = field(default_factory=GivenInputs)
    cases: tuple[Case, ...] = ()
    only_given_cases: bool = False
    diagnose: bool = True
    complete: Callable[["CheckOptions", Signature], "CheckOptions"] | None = None
    save_cases: Path | None = None
    precision: Precision | None = None  # None: as the weights are stored
    limits: AgreementLimits = field(default_factory=AgreementLimits)
    timeout: float | None = None  # seconds for one step of a child process; None: from the estimated work

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise OnnxproofError(f"--precision is '{self.precision}'. Choose from: {', '.join(PRECISIONS)}.")
        if self.timeout is not None and not self.timeout > 0:
            raise OnnxproofError(f"--timeout is {self.timeout}. Give a number of seconds above 0.")
        if self.seed < 0:
            raise OnnxproofError(f"--seed is {self.seed}. Give 0 or more.")
        if self.budget is not None and not 0 <= self.budget < float("inf"):
            raise OnnxproofError(f"--budget is {self.budget}. Give a number of GFLOP, 0 or more, or use --thorough.")
