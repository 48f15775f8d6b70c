"""What the user asked of a verification."""

from dataclasses import dataclass, field

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError


@dataclass(frozen=True)
class CheckOptions:
    """`budget` is in GFLOP. With `only_given_cases`, nothing is generated, and exactly `cases` run."""

    tolerances: Tolerances = field(default_factory=Tolerances)
    seed: int = 0
    budget: float | None = None
    thorough: bool = False
    cases: tuple[Case, ...] = ()
    only_given_cases: bool = False

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise OnnxproofError(f"--seed is {self.seed}. Give 0 or more.")
        if self.budget is not None and not 0 <= self.budget < float("inf"):
            raise OnnxproofError(f"--budget is {self.budget}. Give a number of GFLOP, 0 or more, or use --thorough.")
