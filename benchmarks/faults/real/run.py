"""Builds, confirms and verifies each pair, in worker processes that import PyTorch once."""

import multiprocessing
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnxproof

from ..run import set_up_process
from ..trials import Trial
from .ground_truth import Errors, confirm
from .pairs import Pair
from .planted import PAIRS

_SEED = 0  # `verify`'s default


@dataclass(frozen=True)
class Result:
    """`errors` is None for a pair that could not be built or confirmed."""

    name: str
    errors: Errors | None
    fault: Trial
    twin: Trial

    @property
    def twin_passed(self) -> bool:
        return self.twin.verdict == "pass"

    @property
    def caught(self) -> bool:
        """A check that fails the twin too has not told the two apart."""
        return self.fault.verdict == "fail" and self.twin_passed


def run(pairs: Sequence[Pair], cache: Path, workers: int, verify: bool) -> list[Result]:
    os.environ["OMP_NUM_THREADS"] = "1"  # for every process that starts from here
    set_up_process()
    for export in dict.fromkeys(pair.export for pair in pairs):
        export.folder(cache)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), set_up_process) as pool:
        return list(pool.map(partial(_try, cache, verify), [pair.name for pair in pairs]))


def _try(cache: Path, verify: bool, name: str) -> Result:
    """By name, since a pair's functions cannot be pickled. A broken pair counts as wrong, and the rest still run."""
    pair = PAIRS[name]
    try:
        fault, twin = pair.build(cache)
        errors = confirm(pair, fault, twin, cache)
    except Exception as error:
        broken = Trial(_SEED, "broken", f"{type(error).__name__}: {error}")
        print("WRONG", name, broken.verdict, broken.reason, flush=True)
        return Result(name, None, broken, broken)
    if not verify:
        print(f"ok    {name}: error {errors.fault:.2g}, and {errors.twin:.2g} in the twin", flush=True)
        return Result(name, errors, *[Trial(_SEED, "not run", "")] * 2)
    original = pair.export.original.argument(cache)
    trials = _verify(name, original, fault, "fail"), _verify(f"{name}'s twin", original, twin, "pass")
    result = Result(name, errors, *trials)
    if result.caught:
        shutil.rmtree(fault.parent)
    return result


def _verify(label: str, original: str, folder: Path, right: str) -> Trial:
    """Diagnosis explains a failure once it is found, so leaving it out changes no verdict."""
    try:
        report = onnxproof.verify(original, folder, diagnose=False)
        trial = Trial(_SEED, report.verdict, report.reason, report.findings[0].kind if report.findings else None)
    except onnxproof.OnnxproofError as error:
        trial = Trial(_SEED, "refused", str(error))
    except Exception as error:
        trial = Trial(_SEED, "crashed", f"{type(error).__name__}: {error}")
    if trial.verdict == right:
        print("ok   ", label, trial.verdict, trial.finding or "", flush=True)
    else:
        print(
            "WRONG", label, f"{trial.verdict}. {trial.reason}\n      onnxproof verify {original} {folder}", flush=True
        )
    return trial
