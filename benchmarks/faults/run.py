"""The order of the work, spread over worker processes."""

import logging
import multiprocessing
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import transformers

from .catalogue import SUBJECTS
from .peer import Optimum
from .scores import Result
from .subjects import Subject
from .trials import Trial, is_right, run_trials
from .workspace import Workspace, exported_from


def run(
    subjects: Sequence[Subject], seeds: Sequence[int], workspace: Workspace, optimum: Optimum | None, workers: int
) -> list[Result]:
    os.environ["OMP_NUM_THREADS"] = "1"  # for every process that starts from here
    set_up_process()
    exports = {export.name: export for export in map(exported_from, subjects)}.values()
    by_optimum = [export for export in exports if export.exporter == "optimum"]
    by_others = [export for export in exports if export.exporter != "optimum"]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), set_up_process) as pool:
        print(f"Making {len(exports)} exports", flush=True)
        exporting = pool.map(workspace.export, by_others)
        if optimum:
            optimum.export(by_optimum)
        list(exporting)
        trials = list(pool.map(partial(_try, workspace, seeds), [subject.name for subject in subjects]))
    errors = optimum.validate(subjects, seeds) if optimum else {}
    return [Result(subject, each, errors.get(subject.name)) for subject, each in zip(subjects, trials, strict=True)]


def set_up_process() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()


def _try(workspace: Workspace, seeds: Sequence[int], name: str) -> list[Trial]:
    """By name, since a fault's function cannot be pickled. A broken subject counts as wrong, and the rest still run."""
    subject = SUBJECTS[name]
    try:
        trials = run_trials(subject, workspace, seeds)
    except Exception as error:
        trials = [Trial(seed, "broken", f"{type(error).__name__}: {error}") for seed in seeds]
    mark = "ok   " if all(is_right(subject, trial) for trial in trials) else "WRONG"
    print(mark, name, *(trial.verdict for trial in trials), flush=True)
    return trials
