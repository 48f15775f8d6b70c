"""The score, and the table in the docs."""

from collections import Counter
from importlib.metadata import version
from pathlib import Path

from benchmarks.coverage.catalogue import ENTRIES, Entry
from benchmarks.coverage.results import Result, load_result

_PAGE = Path("docs/coverage.md")
_START, _END = "<!-- coverage:start -->", "<!-- coverage:end -->"
_TARGET = 0.9


def _results() -> dict[Entry, Result]:
    return {entry: load_result(entry.model_type) or Result("not run") for entry in ENTRIES}


def _counts() -> Counter[str]:
    return Counter(result.outcome for result in _results().values())


def target_is_met() -> bool:
    counts = _counts()
    return counts["pass"] >= _TARGET * len(ENTRIES) and set(counts) <= {"pass", "refused"}


def summary() -> str:
    counts = _counts()
    passes, wrong = counts.pop("pass", 0), counts.pop("wrong pass", 0)
    others = "".join(f"{outcome.capitalize()}: {count}. " for outcome, count in counts.most_common())
    return f"{passes} of {len(ENTRIES)} model types pass ({passes / len(ENTRIES):.0%}). {others}Wrong passes: {wrong}."


def write_table() -> None:
    results = _results()
    runs = len({result.run for result in results.values() if result.run})
    libraries = ", ".join(f"{name} {version(name)}" for name in ("transformers", "torch", "onnxruntime"))
    origin = "All rows come from one run."
    if runs > 1:
        origin = f"The rows come from {runs} runs, between which the code changed; each is its type's latest result."
    seconds = sum(result.cpu_seconds for result in results.values())
    lines = [
        f"**{summary()}**",
        "",
        f"Measured with {libraries}, in {seconds / 60:.0f} minutes of CPU time.",
        origin,
        "",
        "| Model type | Task | Outcome | Cases | Cross-check | Remarks |",
        "|---|---|---|--:|--:|---|",
        *(_row(entry, results[entry]) for entry in sorted(results, key=lambda each: (each.task, each.model_type))),
    ]
    before, _, rest = _PAGE.read_text().partition(_START)
    _PAGE.write_text("\n".join([before + _START, *lines, _END + rest.partition(_END)[2]]))


def _row(entry: Entry, result: Result) -> str:
    remarks = [] if entry.cached else ["Without a cache."]
    if result.outcome != "pass":
        remarks.append(result.detail.replace("|", "/"))
    elif result.fixed_image:
        remarks.append("One image size.")
    difference = "" if result.cross_check is None else f"{result.cross_check:.0e}"
    cells = (f"`{entry.model_type}`", entry.task, result.outcome, result.cases or "", difference, " ".join(remarks))
    return f"| {' | '.join(map(str, cells))} |"
