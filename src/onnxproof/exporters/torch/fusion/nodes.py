"""Fuses the norms of a translated graph, and takes out the reshaping that its fused operators have made idle."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxproof.core.graph_names import EMBEDDINGS, PAST, RMS_NORM
from onnxproof.exporters.torch.editing import turn_into
from onnxproof.passes.fusing.editing import maker
from onnxproof.passes.fusing.sizes import Sizes
from onnxproof.passes.fusing.skip_norms import drop_unread_results, fuse_skip_norms, spelt_out_rms_norm


def remove_round_trips(graph: ir.Graph) -> None:
    """The model splits a projection into heads, and they are put side by side again for an operator."""
    for node in graph:
        if (source := _same_as(node)) and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(source)


def _same_as(node: ir.Node) -> ir.Value | None:
    if node.op_type == "Transpose" and (before := maker(node.inputs[0], "Transpose")):
        first, second = (each.attributes.get_ints("perm", ()) for each in (before, node))
        return before.inputs[0] if first and [first[axis] for axis in second] == sorted(first) else None
    shape, step = node.outputs[0].shape, maker(node.outputs[0], "Reshape")
    while step and shape is not None and not shape.has_unknown_dim():
        if (source := step.inputs[0]) and source.shape == shape:
            return source
        step = maker(source, "Reshape")
    return None


def count_rows_in_tokens(graph: ir.Graph) -> None:
    """The tracer may take the batch size from the cache, which a conversion to float16 would then cast whole."""
    tokens = next(value for value in graph.inputs if value.name in ("input_ids", EMBEDDINGS))
    for value in (value for value in graph.inputs if str(value.name).startswith(PAST)):
        for node in value.consumers():
            if node.op_type == "Shape" and node.attributes.get_int("end") == 1:
                node.replace_input_with(0, tokens)


def fuse_norms(model: ir.Model, *, is_standard: bool) -> None:
    """No standard operator takes in the residual sum."""
    graph, sizes = model.graph, Sizes(model.graph)
    for node in graph:
        norm = spelt_out_rms_norm(node, sizes)
        if (
            norm
            and norm.source.dtype == ir.DataType.FLOAT
            and sizes.shape(*norm.weights) == sizes.shape(norm.source)[-1:]
        ):
            kind = "RMSNormalization" if is_standard else RMS_NORM
            turn_into(node, kind, norm.source, *norm.weights, axis=-1, epsilon=norm.epsilon)
    if not is_standard:
        fuse_skip_norms(graph, sizes)
    RemoveUnusedNodesPass()(model)
    drop_unread_results(graph)
    graph.sort()
