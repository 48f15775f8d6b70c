"""The passes, by their value of --dtype or --optimize, and their runner. A new one is a file and a row."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxproof.core.graph_names import USE_CACHE_BRANCH
from onnxproof.passes.files import load_typed, save
from onnxproof.passes.halving import in_bfloat16, in_float16
from onnxproof.passes.optimising import optimised


@dataclass(frozen=True)
class PassContext:
    """An empty folder for temporary files, and the largest magnitude that each value reached on the cases."""

    scratch: Path
    peaks: Mapping[str, float]


@dataclass(frozen=True)
class Pass:
    """A rewrite of one graph that holds its weights. Only a pass that `measures_ranges` is given peaks."""

    apply: Callable[[onnx.ModelProto, PassContext], onnx.ModelProto]
    measures_ranges: bool = False


PASSES: dict[str, Pass] = {
    "fp16": Pass(lambda model, context: in_float16(model, context.peaks), measures_ranges=True),
    "bf16": Pass(lambda model, context: in_bfloat16(model)),
    "O1": Pass(lambda model, context: optimised(model, "O1", context.scratch)),
    "O2": Pass(lambda model, context: optimised(model, "O2", context.scratch)),
    "O3": Pass(lambda model, context: optimised(model, "O3", context.scratch)),
}


def rewrite(scratch: Path, name: str, source: Path, target: Path, peaks: Mapping[str, float]) -> None:
    """Write what the pass `name` makes of `source` to `target`, which may be the same file.

    It runs in a child process, since it holds all the weights.
    """

    def apply(model: onnx.ModelProto) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            return PASSES[name].apply(model, PassContext(Path(folder), peaks))

    model, external = load_typed(source)
    if [(node.op_type, *node.input) for node in model.graph.node] == [("If", USE_CACHE_BRANCH)]:
        from onnxproof.passes.branches import through_branches  # onnx_ir is slow to import

        model = through_branches(model, apply)
    else:
        model = apply(model)
    save(model, target, external=external)


def open_workbench(*arguments: Any) -> Any:
    """A quantiser's workbench. Only its own process imports it, since onnx_ir is slow to import."""
    from onnxproof.passes.quantising.workbench import Workbench

    return Workbench(*arguments)
