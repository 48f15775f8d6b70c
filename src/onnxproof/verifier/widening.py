"""Lets a graph of reduced precision give half outputs where the original gives float32."""

from pathlib import Path

import numpy as np

from onnxproof.core.case import Array, Case
from onnxproof.core.signature import Output
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.judge import Judge, Judgement

_LOWEST_FLOAT16 = float(np.finfo(np.float16).min)


class WideningJudge(Judge):
    def judge(self, case: Case, output: Output, route: str, actual: Spooled) -> Judgement:
        steps = zip(actual.steps, self._reference.result(case).steps, strict=False)
        widened = tuple(
            ours | {name: _widened(*(_read(each, name) for each in (ours, theirs))) for name in ours.keys() & theirs}
            for ours, theirs in steps
        )
        return super().judge(case, output, route, Spooled(widened))


def _read(step: dict[str, Array | Path], name: str) -> Array:
    return Spooled((step,)).output(name)[0]


def _widened(actual: Array, desired: Array) -> Array:
    if desired.dtype != np.float32 or actual.dtype.name not in ("float16", "bfloat16"):
        return actual
    wide = actual.astype(np.float32)
    if wide.shape != desired.shape:
        return wide
    # A score that is masked out cannot be as low in float16.
    return np.where((wide == _LOWEST_FLOAT16) & (desired <= -1e30), desired, wide)
