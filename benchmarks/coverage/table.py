"""The score, and its place in the docs."""

from collections import Counter
from collections.abc import Collection, Mapping

from benchmarks.coverage.catalogue import ENTRIES, FUSED, Entry
from benchmarks.coverage.results import Result, load_result
from benchmarks.publishing import machine, table, write_between_markers, write_csv

_MARKERS = "<!-- coverage:start -->", "<!-- coverage:end -->"
_COLUMNS = ("model_type", "task", "outcome", "with_fuse", "cases", "cross_check", "remarks")
_TARGET, _MOST_REFUSED_DECODERS = 0.9, 3


def _results() -> dict[Entry, Result]:
    return {entry: load_result(entry.name) or Result("not run") for entry in (*ENTRIES, *FUSED.values())}


def target_is_met() -> bool:
    outcomes = {entry: result.outcome for entry, result in _results().items()}
    refused = [entry for entry, fused in FUSED.items() if "refused" in (outcomes[entry], outcomes[fused])]
    return (
        sum(outcomes[entry] == "pass" for entry in ENTRIES) >= _TARGET * len(ENTRIES)
        and len(refused) <= _MOST_REFUSED_DECODERS
        and set(outcomes.values()) <= {"pass", "refused"}
    )


def summary() -> str:
    return f"{_score(ENTRIES, 'model types pass')} {_score(FUSED.values(), 'decoders pass with `--fuse`')}"


def _score(entries: Collection[Entry], what: str) -> str:
    counts = Counter(result.outcome for entry, result in _results().items() if entry in entries)
    passes, wrong = counts.pop("pass", 0), counts.pop("wrong pass", 0)
    others = "".join(f"{outcome.capitalize()}: {count}. " for outcome, count in counts.most_common())
    return f"{passes} of {len(entries)} {what} ({passes / len(entries):.0%}). {others}Wrong passes: {wrong}."


def write_table() -> None:
    results = _results()
    runs = len({result.run for result in results.values() if result.run})
    origin = "All rows come from one run."
    if runs > 1:
        origin = f"The rows come from {runs} runs, between which the code changed; each is its type's latest result."
    seconds = sum(result.cpu_seconds for result in results.values())
    entries = sorted(ENTRIES, key=lambda each: (each.task, each.model_type))
    link = write_csv("coverage.csv", _COLUMNS, (_row(entry, results) for entry in entries))
    measured = f"Measured on {machine()}, in {seconds / 60:.0f} minutes of CPU time."
    sections = [f"**{summary()}**", f"{measured}\n{origin} {link} has each type."]
    exceptions = [
        (f"`{entry.model_type}`" + ("" if entry in ENTRIES else " with `--fuse`"), result.outcome, result.detail)
        for entry, result in results.items()
        if result.outcome != "pass"
    ]
    if exceptions:
        sections.append(table(("Not passing", "Outcome", "Reason"), exceptions))
    write_between_markers(_MARKERS, "\n\n".join(sections))


def _row(entry: Entry, results: Mapping[Entry, Result]) -> tuple[object, ...]:
    plain, fused = results[entry], results[FUSED[entry]] if entry in FUSED else None
    trials = [plain, fused] if fused else [plain]
    remarks = dict.fromkeys(each.detail for each in trials if each.outcome != "pass")
    remark = " ".join(remarks) or "One image size." * plain.fixed_image
    differences = [each.cross_check for each in trials if each.cross_check is not None]
    difference = f"{max(differences):.0e}" if differences else ""
    with_fuse = ": ".join(filter(None, (fused.outcome, fused.fused_layers))) if fused else ""
    return entry.model_type, entry.task, plain.outcome, with_fuse, plain.cases or "", difference, remark
