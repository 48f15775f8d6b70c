"""Fuses a residual sum with the layer norm or RMS norm that reads it."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxproof.passes.fusing.editing import MICROSOFT, Replacement, either_way, hand_over, maker, operands
from onnxproof.passes.fusing.sizes import Sizes, same_shape

_RANK = 3  # batch, length and width
_DEFAULT_EPSILON = 1e-5
_FUSED = {
    "LayerNormalization": "SkipLayerNormalization",
    "SimplifiedLayerNormalization": "SkipSimplifiedLayerNormalization",
    "RMSNormalization": "SkipSimplifiedLayerNormalization",
}


@dataclass(frozen=True)
class _Norm:
    fused_kind: str
    source: ir.Value
    weights: list[ir.Value]
    epsilon: float


def fuse_skip_norms(graph: ir.Graph, sizes: Sizes) -> None:
    for node in list(graph):
        norm = _single_norm(node) or spelt_out_rms_norm(node, sizes)
        if norm is None or norm.source.dtype != ir.DataType.FLOAT or not (addition := maker(norm.source, "Add")):
            continue
        shape, (first, second) = sizes.shape(norm.source), operands(addition)
        if len(shape) != _RANK or not same_shape(sizes.shape(first), sizes.shape(second)):
            continue
        if not all(sizes.shape(each) == shape[-1:] for each in norm.weights):
            continue
        inputs: list[ir.Value | None] = [first, second, *norm.weights]
        # It stands where the sum stood, since other readers of the sum may come before the norm.
        fused = Replacement(graph, addition, node).node(
            norm.fused_kind, inputs, domain=MICROSOFT, outputs=4, epsilon=norm.epsilon
        )
        for old, new in ((node.outputs[0], fused.outputs[0]), (norm.source, fused.outputs[3])):
            sizes.alias(new, old)
            hand_over(old, new)


def drop_unread_results(graph: ir.Graph) -> None:
    """A skip norm computes the statistics and the sum only if they have names."""
    for node in graph:
        if node.op_type in _FUSED.values():
            for value in node.outputs[1:]:
                if not value.uses() and not value.is_graph_output():
                    value.name, value.type, value.shape = "", None, None


def _single_norm(node: ir.Node) -> _Norm | None:
    if node.op_type not in _FUSED or node.attributes.get_int("axis", -1) not in (-1, _RANK - 1):
        return None
    source, *weights = operands(node)
    return _Norm(_FUSED[node.op_type], source, weights, node.attributes.get_float("epsilon", _DEFAULT_EPSILON))


def spelt_out_rms_norm(node: ir.Node, sizes: Sizes) -> _Norm | None:
    """weight * (x * (1 / sqrt(mean(x ** 2) + epsilon))). ONNX Runtime knows only the form with a division."""
    for weight, normalised in either_way(node if node.op_type == "Mul" else None):
        for source, factor in either_way(maker(normalised, "Mul")):
            for mean, offset in either_way(maker(_under_inverse_root(factor, sizes), "Add")):
                if (epsilon := sizes.number(offset)) is not None and _is_mean_square(mean, source, sizes):
                    return _Norm(_FUSED["RMSNormalization"], source, [weight], float(epsilon))
    return None


def _under_inverse_root(value: ir.Value, sizes: Sizes) -> ir.Value | None:
    if (power := maker(value, "Pow")) and sizes.number(power.inputs[1]) == -0.5:
        return power.inputs[0]
    inverse = maker(value, "Reciprocal", "Div")
    if inverse is None or (inverse.op_type == "Div" and sizes.number(inverse.inputs[0]) != 1):
        return None
    return root.inputs[0] if (root := maker(inverse.inputs[-1], "Sqrt")) else None


def _is_mean_square(value: ir.Value, source: ir.Value, sizes: Sizes) -> bool:
    mean = maker(value, "ReduceMean")
    if mean is None or not mean.attributes.get_int("keepdims", 1) or not (power := maker(mean.inputs[0], "Pow")):
        return False
    axes = [*mean.attributes.get_ints("axes", ()), *map(sizes.number, mean.inputs[1:])]
    return (
        axes in ([-1], [len(sizes.shape(source)) - 1])
        and power.inputs[0] is source
        and sizes.number(power.inputs[1]) == 2
    )
