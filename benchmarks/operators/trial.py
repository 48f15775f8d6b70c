"""Tries each row in a process of its own, forked from one that has paid for the imports."""

import gc
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import onnxproof
from benchmarks.coverage.cross_check import DisagreementError
from benchmarks.operators.cross_check import cross_check
from benchmarks.operators.functions import FUNCTIONS
from benchmarks.operators.layers import LAYERS
from benchmarks.operators.results import Result
from benchmarks.operators.rows import TRACED_SIZES, Row
from onnxproof.core.errors import first_line
from onnxproof.processes.hosts import ThisProcess
from onnxproof.verifier import candidate_runs

ROWS = LAYERS | FUNCTIONS
_CPU_SECONDS = 30


def warm_up() -> None:
    """A first export imports much and builds the translator's tables. It runs no runtime, whose threads do not fork."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        _export(ROWS["Softshrink"], Path(folder), verify=False)
    gc.collect()
    gc.freeze()


def try_apart(name: str) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_timed, name).result()
        except Exception as error:
            return Result("broken", detail=f"{type(error).__name__}: {first_line(error)}")


def _timed(name: str) -> Result:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    gc.disable()  # the process is short-lived
    result = try_here(ROWS[name])
    return replace(result, cpu_seconds=round(sum(os.times()[:4]), 1))


def try_here(row: Row, **options: Any) -> Result:
    """The runtime too runs in this process: starting a child for it would cost more than all the rest."""
    with tempfile.TemporaryDirectory() as folder, patch.object(candidate_runs, "Child", _here):
        try:
            report = _export(row, Path(folder), **options)
        except onnxproof.OnnxproofError as error:
            if error.report is None:
                return Result("refused", detail=first_line(error))
            return Result(error.report.verdict, len(error.report.cases), detail=first_line(error))
        try:
            return Result(report.verdict, len(report.cases), f"{cross_check(row, Path(folder) / 'model.onnx'):.0e}")
        except DisagreementError as error:
            return Result("wrong pass", len(report.cases), detail=first_line(error))


def _export(row: Row, folder: Path, **options: Any) -> onnxproof.Report:
    torch.manual_seed(0)
    sample = row.draw(TRACED_SIZES)
    return onnxproof.export(
        row.module, folder, inputs=sample, dynamic_axes=row.dynamic_axes, cache=False, diagnose=False, **options
    )


def _here(factory: Callable[..., Any], *arguments: object, effort: object = None) -> ThisProcess[Any]:
    return ThisProcess(factory(*arguments))
