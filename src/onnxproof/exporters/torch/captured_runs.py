"""Runs a case through the captured program, which tells a fault of the capture from one of the translation."""

from collections.abc import Sequence
from pathlib import Path

import torch

from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.signature import Decoding
from onnxproof.exporters.torch.capture import Captured
from onnxproof.graphs.pipeline import Pipeline
from onnxproof.graphs.routes import Route
from onnxproof.processes.spool import Spooled
from onnxproof.sources.pytorch.original import as_tensors


def run_captured(captured: object, route: Route, decoding: Decoding | None, case: Case, spool: Path) -> Spooled | None:
    if not isinstance(captured, Captured) or set(captured.inputs) != set(route.first.inputs):
        return None
    pipeline = Pipeline(decoding, lambda path: _ProgramSession(captured))
    pipeline.open(route)
    return Spooled.write(pipeline.run(case), spool)


class _ProgramSession:
    def __init__(self, captured: Captured) -> None:
        self._captured, self._module = captured, captured.program.module(check_guards=False)

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        tensors = as_tensors(feeds)
        with torch.no_grad():
            results = self._module(*(tensors[name] for name in self._captured.inputs))
        by_name = dict(zip(self._captured.outputs, results, strict=False))
        return [by_name[name].detach().numpy() for name in outputs]
