"""Takes one graph file through one pass. It runs in a child process, since it holds all the weights."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx

from onnxproof.core.graph_names import USE_CACHE_BRANCH
from onnxproof.passes.files import load_typed, save
from onnxproof.passes.table import PASSES, PassContext


def rewrite(scratch: Path, name: str, source: Path, target: Path, peaks: Mapping[str, float]) -> None:
    """Write what the pass `name` makes of `source` to `target`, which may be the same file."""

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
