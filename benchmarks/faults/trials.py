"""Puts one subject before `onnxproof.verify`."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnxproof
from onnxproof.core.text import silent
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.replay import replay_cases

from . import models
from .ground_truth import confirm_correct, confirm_fault
from .subjects import Fault, Subject
from .workspace import Workspace


@dataclass(frozen=True)
class Trial:
    """`verdict` is `refused` where nothing was judged. `finding` and `module` are those of the first finding."""

    seed: int
    verdict: str
    reason: str
    finding: str | None = None
    module: str | None = None
    condition: str | None = None
    replays: tuple[str, ...] = ()  # the verdicts of the saved cases on this graph, and on the clean one


def is_right(subject: Subject, trial: Trial) -> bool:
    return trial.verdict == ("fail" if isinstance(subject, Fault) else "pass")


def is_located(fault: Fault, trial: Trial) -> bool:
    return bool(fault.module and trial.module) and trial.module in (fault.module, fault.module.rpartition(".")[0])


def has_exact_threshold(fault: Fault, trial: Trial) -> bool:
    assert fault.threshold
    last_good = fault.threshold.last_good
    return f"agrees up to {fault.threshold.axis} {last_good}, differs from {last_good + 1}" in str(trial.condition)


def replays_rightly(trial: Trial) -> bool:
    return trial.replays == ("fail", "pass")


def run_trials(subject: Subject, workspace: Workspace, seeds: Sequence[int]) -> list[Trial]:
    workspace.build(subject)
    if isinstance(subject, Fault):
        confirm_fault(subject, workspace.folder(subject), workspace.folder(subject.clean))
    else:
        confirm_correct(subject, workspace.folder(subject))
    return [_verify(subject, workspace, seed, in_depth=seed == seeds[0]) for seed in seeds]


def _verify(subject: Subject, workspace: Workspace, seed: int, in_depth: bool) -> Trial:
    """`in_depth`, a failure is also diagnosed, saved and replayed. That changes no verdict, so one seed does."""
    model, folder = models.load(subject.model), workspace.folder(subject)
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "cases") if in_depth and isinstance(subject, Fault) else None
        try:
            report = onnxproof.verify(model, folder, seed=seed, diagnose=in_depth, save_cases=saved, **subject.options)
        except onnxproof.OnnxproofError as error:
            return Trial(seed, "refused", str(error))
        if not report.findings:
            return Trial(seed, report.verdict, report.reason)
        first = report.findings[0]
        graphs = (folder, workspace.folder(subject.clean)) if saved and isinstance(subject, Fault) else ()
        replays = tuple(_replay(saved, graph) for graph in graphs if saved and saved.exists())
    return Trial(seed, report.verdict, report.reason, first.kind, first.module, first.condition, replays)


def _replay(cases: Path, graph: Path) -> str:
    try:
        return replay_cases(cases, str(graph), CheckOptions(), silent).verdict
    except onnxproof.OnnxproofError as error:
        return f"refused: {error}"
