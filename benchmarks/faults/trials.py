"""Puts one subject before `onnxproof.verify`."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnxproof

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


def is_right(subject: Subject, trial: Trial) -> bool:
    return trial.verdict == ("fail" if isinstance(subject, Fault) else "pass")


def is_located(fault: Fault, trial: Trial) -> bool:
    return bool(fault.module and trial.module) and trial.module in (fault.module, fault.module.rpartition(".")[0])


def run_trials(subject: Subject, workspace: Workspace, seeds: Sequence[int]) -> list[Trial]:
    workspace.build(subject)
    if isinstance(subject, Fault):
        confirm_fault(subject, workspace.folder(subject), workspace.folder(subject.clean))
    else:
        confirm_correct(subject, workspace.folder(subject))
    return [_verify(subject, workspace, seed) for seed in seeds]


def _verify(subject: Subject, workspace: Workspace, seed: int) -> Trial:
    model = models.as_users_give_it(subject.model)
    try:
        report = onnxproof.verify(model, workspace.folder(subject), seed=seed, **subject.options)
    except onnxproof.OnnxproofError as error:
        return Trial(seed, "refused", str(error))
    if not report.findings:
        return Trial(seed, report.verdict, report.reason)
    return Trial(seed, report.verdict, report.reason, report.findings[0].kind, report.findings[0].module)
