"""Takes one graph file through one step of a variant. It runs in a child process, since it holds all the weights."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxproof.passes.branches import through_branches
from onnxproof.passes.files import load_typed, save
from onnxproof.passes.halving import in_bfloat16, in_float16
from onnxproof.passes.optimising import optimised
from onnxproof.passes.quantising import in_int8, in_q4


@dataclass(frozen=True)
class Rewriter:
    scratch: Path

    def rewrite(self, source: Path, target: Path, step: str, peaks: Mapping[str, float]) -> None:
        """`step` is a value of --optimize, --quantize or --dtype. `target` may be `source`."""
        model, external = load_typed(source)
        save(through_branches(model, lambda graph: self._apply(graph, step, peaks)), target, external=external)

    def _apply(self, model: onnx.ModelProto, step: str, peaks: Mapping[str, float]) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            match step:
                case "fp16":
                    return in_float16(model, peaks)
                case "bf16":
                    return in_bfloat16(model)
                case "int8":
                    return in_int8(model, Path(folder))
                case "q4":
                    return in_q4(model)
                case _:
                    return optimised(model, step, Path(folder))
