"""Applies the fusions to a graph that ONNX Runtime has optimised."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxproof.passes.fusing.attention import fuse_attention
from onnxproof.passes.fusing.sizes import Sizes
from onnxproof.passes.fusing.skip_norms import drop_unread_results, fuse_skip_norms


def fused(path: Path) -> onnx.ModelProto:
    """The model at `path` with its attention and skip norms fused. A layer that does not fit stays as it is."""
    model = ir.load(path)
    sizes, nodes = Sizes(model.graph), len(model.graph)
    fuse_attention(model.graph, sizes)
    fuse_skip_norms(model.graph, sizes)
    if len(model.graph) == nodes:
        return onnx.load(path)
    RemoveUnusedNodesPass()(model)
    drop_unread_results(model.graph)
    model.graph.sort()  # a layer may now read a bias that was made for a later one
    for value in model.graph.initializers.values():
        if not value.is_graph_input():
            value.type = value.shape = None  # it would go stale when a later pass converts the weight
    result = ir.to_proto(model)
    onnx.load_external_data_for_model(result, str(path.parent))
    return result
