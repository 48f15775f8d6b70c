"""The results as Markdown, and their place in the documentation."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from benchmarks.publishing import machine, table, write_between_markers, write_csv

from .models import MODELS
from .peer import PeerErrors
from .subjects import Export, Fault, Kind, Subject
from .trials import Trial, has_exact_threshold, is_located, is_right, replays_rightly

MARKERS = "<!-- results: begin -->", "<!-- results: end -->"
LOCATED = "The first finding names the module or its parent"
_ONLY_A_WARNING = {"AtolError", "OutputMatchError"}  # `optimum-cli export onnx` logs these and exits with 0


@dataclass(frozen=True)
class Result:
    subject: Subject
    trials: list[Trial]
    optimum: PeerErrors = None

    @property
    def wrong_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if not is_right(self.subject, trial)]

    @property
    def optimum_right(self) -> list[bool]:
        return [bool(error) == isinstance(self.subject, Fault) for error in self.optimum or ()]


def summary(results: Sequence[Result]) -> str:
    faults, exports = _of(Fault, results), _of(Export, results)
    rows = [("Faults caught", *_scores(faults)), ("Correct exports passed", *_scores(exports))]
    lines = [table(("With every seed", "onnxproof", "Optimum"), rows), ""]
    if caught := [result for result in faults if result.optimum and all(result.optimum_right)]:
        warned = sum(set(result.optimum) <= _ONLY_A_WARNING for result in caught)
        sometimes = sum(any(result.optimum_right) for result in faults) - len(caught)
        lines.append(
            f"Of Optimum's {len(caught)} catches, {warned} are warnings. It catches {sometimes} more with some seeds."
        )
    rows = [(what, share(outcomes.values(), bool)) for what, outcomes in diagnosis(results).items()]
    return "\n".join([*lines, "", table(("Diagnosis, with the first seed", "onnxproof"), rows)])


def diagnosis(results: Sequence[Result]) -> dict[str, dict[str, bool]]:
    """For each promise, the faults that it applies to, and whether it was kept."""
    first = [(result.subject, result.trials[0]) for result in _of(Fault, results)]
    return {
        LOCATED: {fault.name: is_located(fault, trial) for fault, trial in first if fault.module},
        "The threshold is found exactly": {
            fault.name: has_exact_threshold(fault, trial) for fault, trial in first if fault.threshold
        },
        "Saved cases fail again, and pass on the clean graph": {
            fault.name: replays_rightly(trial) for fault, trial in first if trial.replays
        },
    }


def publish(results: Sequence[Result], seeds: Sequence[int], command: str) -> None:
    faults, exports = _of(Fault, results), _of(Export, results)
    by_kind = {kind: [result for result in faults if result.subject.kind == kind] for kind in Kind}
    kinds = [(kind, *_scores(group)) for kind, group in by_kind.items() if group]
    each_fault = [
        (result.subject.name, result.subject.model, kind, *_seeds_right(result))
        for kind, group in by_kind.items()
        for result in group
    ]
    each_export = [
        (MODELS[result.subject.model].hub_id or result.subject.model, result.subject.exporter, *_seeds_right(result))
        for result in exports
    ]
    faults_link = write_csv("toy-faults.csv", ("fault", "model", "kind", "onnxproof", "optimum"), each_fault)
    exports_link = write_csv("toy-correct-exports.csv", ("model", "exporter", "onnxproof", "optimum"), each_export)
    sections = [
        f"`{command}`, seeds {', '.join(map(str, seeds))}; {machine()}.",
        summary(results),
        table(("Faults caught with every seed", "onnxproof", "Optimum"), kinds),
        f"{faults_link} and {exports_link} give, for each subject,\nthe seeds with a right verdict.",
    ]
    if wrong := [f"`{result.subject.name}`" for result in results if result.wrong_trials]:
        sections.append(f"onnxproof is wrong with some seed on {', '.join(wrong)}.")
    write_between_markers(MARKERS, "\n\n".join(sections))


def _of(subject_class: type, results: Sequence[Result]) -> list[Result]:
    return [result for result in results if isinstance(result.subject, subject_class)]


def _scores(results: Sequence[Result]) -> tuple[str, str]:
    taken = [result for result in results if result.optimum]
    ours = share(results, lambda result: not result.wrong_trials)
    return ours, share(taken, lambda result: all(result.optimum_right))


def _seeds_right(result: Result) -> tuple[str, str]:
    return share(result.trials, lambda trial: is_right(result.subject, trial)), share(result.optimum_right, bool)


def share(items: Collection, counts: Callable[..., bool]) -> str:
    return f"{sum(map(counts, items))} of {len(items)}" if items else "n/a"
