"""What became of one model type. Each result is a file, so that a later run can redo only some."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

FOLDER = Path("build/coverage")


@dataclass(frozen=True)
class Result:
    """`outcome` is a verdict, `refused` (exit 2), `wrong pass`, or `broken` where the trial did not finish.

    It is `not fused` where only the plain graph passed, though a fused one was asked for.
    """

    outcome: str
    detail: str = ""
    cases: int = 0
    fixed_image: bool = False
    cross_check: float | None = None
    cpu_seconds: float = 0.0
    run: str = ""
    fused_layers: str = ""

    def save(self, name: str) -> None:
        (FOLDER / f"{name}.json").write_text(json.dumps(asdict(self)))


def load_result(name: str) -> Result | None:
    path = FOLDER / f"{name}.json"
    return Result(**json.loads(path.read_text())) if path.exists() else None
