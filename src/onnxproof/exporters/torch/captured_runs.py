"""Runs a case through the captured program, which tells a fault of the capture from one of the translation."""

from collections.abc import Sequence
from pathlib import Path

import torch

from onnxproof.core.case import Array, Arrays, Case
from onnxproof.exporters.recipe import Recipe
from onnxproof.exporters.torch.capture import Captured
from onnxproof.exporters.torch.tracing import capture_part
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Stepper
from onnxproof.processes.spool import Spooled
from onnxproof.sources.pytorch.original import TorchOriginal, as_tensors


def run_captured(original: TorchOriginal, recipe: Recipe, program: Program, case: Case, spool: Path) -> Spooled | None:
    """None if the model cannot be captured again, or the graph has other inputs."""
    try:
        captured = capture_part(original, recipe.signature, "model", [])
    except Exception:  # an error here must not be taken for the captured program's refusal of the case
        return None
    if set(captured.inputs) != set(program.graphs[0].inputs):
        return None
    return Spooled.write(Stepper(lambda path: _ProgramSession(captured)).open(program).run(case), spool)


class _ProgramSession:
    def __init__(self, captured: Captured) -> None:
        self._captured, self._module = captured, captured.program.module(check_guards=False)

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        tensors = as_tensors(feeds)
        with torch.no_grad():
            results = self._module(*(tensors[name] for name in self._captured.inputs))
        by_name = dict(zip(self._captured.outputs, results, strict=False))
        return [by_name[name].detach().numpy() for name in outputs]
