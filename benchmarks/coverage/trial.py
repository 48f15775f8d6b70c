"""Tries each model in a process of its own, forked from one that has paid for the imports."""

import gc
import os
import resource
import signal
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import torch

import onnxproof
from benchmarks.coverage.catalogue import Entry
from benchmarks.coverage.cross_check import DisagreementError, cross_check
from benchmarks.coverage.models import small_model
from benchmarks.coverage.results import FOLDER, Result, load_result
from onnxproof.core.errors import first_line
from onnxproof.core.report import Fusion

_CPU_SECONDS, _WALL_SECONDS = 60, 600
_WARM_UP = Entry("mixtral", "text-generation")  # it needs the decompositions too


def warm_up() -> None:
    """A first export imports much and builds the translator's tables. It runs no runtime, whose threads do not fork."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        onnxproof.export(small_model(_WARM_UP), folder, verify=False, cache=False)
    gc.collect()
    gc.freeze()


def try_apart(entry: Entry, run: str) -> Result:
    Result("broken", "The process died, or ran out of time.", run=run).save(entry.name)
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            with (FOLDER / f"{entry.name}.log").open("w") as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
            resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
            signal.alarm(_WALL_SECONDS)
            result = _try(entry)
            replace(result, cpu_seconds=round(sum(os.times()[:4]), 1), run=run).save(entry.name)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    saved = load_result(entry.name)
    assert saved
    return saved


def _try(entry: Entry) -> Result:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _export(entry, Path(folder) / "onnx")
    except Exception as error:
        traceback.print_exc()
        return Result("broken", f"{type(error).__name__}: {first_line(error)}")


def _export(entry: Entry, folder: Path) -> Result:
    model = small_model(entry)
    generates = entry.task.endswith(("text-generation", "to-text")) or (
        entry.task == "automatic-speech-recognition" and model.config.is_encoder_decoder
    )
    task = entry.task + "-with-past" * generates
    try:
        report = onnxproof.export(model, folder, task=task, fuse=entry.fused, cache=False)
    except onnxproof.OnnxproofError as error:
        traceback.print_exc()
        if error.report is None:
            return Result("refused", str(error))
        print(*error.report.findings, *error.report.notes, sep="\n", file=sys.stderr)
        return Result(error.report.verdict, error.report.reason, len(error.report.cases))
    assert report.export
    if entry.fused and not report.export.fusion:
        return Result("not fused", " ".join(report.notes), len(report.cases))
    fixed_image = "pixel_values" in report.cases[0].shapes and "height" not in report.export.dynamic_axes
    passed = Result("pass", " ".join(report.notes), len(report.cases), fixed_image)
    if fusion := report.export.fusion:
        passed = replace(passed, fused_layers=_fused_layers(fusion))
    try:
        return replace(passed, cross_check=cross_check(model, folder, one_token_steps=entry.fused))
    except DisagreementError as error:
        return replace(passed, outcome="wrong pass", detail=str(error))


def _fused_layers(fusion: Fusion) -> str:
    attention = fusion.fused_attention + fusion.plain_attention
    counts = [f"{fusion.fused_attention} of {attention} attention"] * bool(attention)
    return ", ".join(counts + [f"{fusion.state_operators} state"] * bool(fusion.state_operators))
