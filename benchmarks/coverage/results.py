"""What became of one model type. Each result is a file, so that a later run can redo only some."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

FOLDER = Path("build/coverage")


@dataclass(frozen=True)
class Result:
    """`outcome` is a verdict, `refused` (exit 2), `wrong pass`, or `broken` where the trial did not finish."""

    outcome: str
    detail: str = ""
    cases: int = 0
    fixed_image: bool = False
    cross_check: float | None = None
    cpu_seconds: float = 0.0
    run: str = ""

    def save(self, model_type: str) -> None:
        (FOLDER / f"{model_type}.json").write_text(json.dumps(asdict(self)))


def load_result(model_type: str) -> Result | None:
    path = FOLDER / f"{model_type}.json"
    return Result(**json.loads(path.read_text())) if path.exists() else None
