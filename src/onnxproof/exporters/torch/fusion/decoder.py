"""Fuses a decoder: calls are replaced while it is traced, and nodes once it is translated."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir
import torch

from onnxproof.core import graph_names as names
from onnxproof.core.report import Fusion
from onnxproof.exporters.recipe import Recipe
from onnxproof.exporters.torch.capture import Unit
from onnxproof.exporters.torch.fusion.attention import AttentionCalls
from onnxproof.exporters.torch.fusion.nodes import count_rows_in_tokens, fuse_norms, remove_round_trips
from onnxproof.exporters.torch.fusion.rotary import RotaryCalls
from onnxproof.sources.pytorch.original import Tensors

_FIRST_STANDARD_OPSET = 23
_ATTENTION = ("GroupQueryAttention", "Attention")
_FUSED_IN_DEFAULT_DOMAIN = ("Attention", "RotaryEmbedding", "RMSNormalization", names.RMS_NORM)
_BETWEEN_SOFTMAX_AND_VALUES = ("Cast", "Identity", "Mul", "Reshape", "Slice", "Transpose", "Where")


class DecoderFusion:
    """It first rehearses on real tensors, where each call's result shows which fused form would give the same."""

    def __init__(self, recipe: Recipe) -> None:
        self._standard_opset = recipe.opset if recipe.opset >= _FIRST_STANDARD_OPSET else None
        self._attention = AttentionCalls(self._standard_opset, pads_right=recipe.target.pads_right)
        self._rotary = RotaryCalls(self._standard_opset)

    @contextmanager
    def applied_to(self, root: torch.nn.Module, unit: Unit) -> Iterator[Unit]:
        def forward(inputs: Tensors) -> Tensors:
            self._attention.start_trace(inputs)
            self._rotary.start_trace()
            return unit.forward(inputs)

        with self._attention.replaced(), self._rotary.replaced(root):
            self._attention.rehearse(unit)
            yield replace(unit, forward=forward)

    def rewrite(self, model: ir.Model) -> None:
        """For the translated graph, while its values have shapes."""
        remove_round_trips(model.graph)
        count_rows_in_tokens(model.graph)
        fuse_norms(model, is_standard=self._standard_opset is not None)

    def record(self, graph: ir.Graph) -> Fusion:
        fused = Counter(node.op_type for node in graph if node.domain or node.op_type in _FUSED_IN_DEFAULT_DOMAIN)
        plain = sum(_weighs_values(node) for node in graph if node.op_type == "Softmax")
        is_cached = any(str(value.name).startswith(names.PAST) for value in graph.inputs)
        unseen = ["the model does not use transformers' attention interface"] * is_cached
        return Fusion(
            fused_attention=sum(fused[kind] for kind in _ATTENTION),
            plain_attention=plain,
            why_plain=tuple(self._attention.obstacles or unseen) if plain else (),
            operators=dict(sorted(fused.items())),
        )


def _weighs_values(node: ir.Node) -> bool:
    """Whether its result goes into a product, as attention's weights do and a router's do not."""
    readers = node.outputs[0].consumers()
    return any(
        each.op_type == "MatMul" or (each.op_type in _BETWEEN_SOFTMAX_AND_VALUES and _weighs_values(each))
        for each in readers
    )
