"""What became of each row, the score, and their place in the docs."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, fields
from importlib.metadata import version
from pathlib import Path

from benchmarks.publishing import write_between_markers, write_csv

_MARKERS = "<!-- operators:start -->", "<!-- operators:end -->"
_LATEST = Path("build/operators.json")
_TARGET = 0.97


@dataclass(frozen=True)
class Result:
    """`outcome` is a verdict, `refused` (exit 2), `wrong pass`, `not run`, or `broken` if the trial died."""

    outcome: str
    cases: int = 0
    cross_check: str = ""
    cpu_seconds: float = 0.0
    detail: str = ""
    run: str = ""


def load_results() -> dict[str, Result]:
    """Each row's latest result, so that a later run can redo only some."""
    saved = json.loads(_LATEST.read_text()) if _LATEST.exists() else {}
    return {name: Result(**each) for name, each in saved.items()}


def save_result(name: str, result: Result) -> None:
    _LATEST.parent.mkdir(exist_ok=True)
    _LATEST.write_text(json.dumps({key: asdict(each) for key, each in (load_results() | {name: result}).items()}))


def target_is_met(results: Mapping[str, Result]) -> bool:
    counts = Counter(result.outcome for result in results.values())
    return counts["pass"] >= _TARGET * len(results) and not counts["wrong pass"]


def summary(results: Mapping[str, Result]) -> str:
    counts = Counter(result.outcome for result in results.values())
    passes, wrong = counts.pop("pass", 0), counts.pop("wrong pass", 0)
    others = "".join(f"{outcome.capitalize()}: {count}. " for outcome, count in counts.most_common())
    return f"{passes} of {len(results)} rows pass ({passes / len(results):.1%}). {others}Wrong passes: {wrong}."


def publish(results: Mapping[str, Result]) -> None:
    header = ["row", *(field.name for field in fields(Result))]
    link = write_csv("operators.csv", header, ((name, *astuple(result)) for name, result in results.items()))
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "onnxscript", "onnxruntime"))
    minutes = sum(result.cpu_seconds for result in results.values()) / 60
    lines = [f"**{summary(results)}**", "", f"Measured with {libraries}, in {minutes:.0f} minutes of CPU time."]
    if (runs := len({result.run for result in results.values() if result.run})) > 1:
        lines.append(f"The rows come from {runs} runs, between which the code changed; each is its latest result.")
    if others := [f"`{name}` ({each.outcome})" for name, each in results.items() if each.outcome != "pass"]:
        lines.append(f"Not passing: {', '.join(others)}.")
    write_between_markers(_MARKERS, "\n".join([*lines, f"{link} has each row."]))
