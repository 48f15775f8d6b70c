"""Estimates a run's operations from the weights: each is used once for every position of the input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from onnxproof.cases.build import shape_of
from onnxproof.core.signature import Input, Signature
from onnxproof.sources.onnx.side_files import SideFiles
from onnxproof.sources.onnx.usage import Usage

_PIXELS_PER_POSITION = 256  # a patch of 16 by 16, and about what the strides of a convolutional network come to
_SAMPLES_PER_POSITION = 320
_WORK_PER_CALL = 2e7  # handing a case from process to process, in the operations that would take as long
_WORK_PER_NODE = 1e5
_WORK_PER_WEIGHT_READ = 16
_SOFTMAX_WORK_PER_SCORE = 300
_WEIGHTS_PER_LAYER_IN_WIDTHS_SQUARED = 12
_USUAL_HEAD_WIDTH = 64


def with_work(signature: Signature, usages: Sequence[Usage], side: SideFiles) -> Signature:
    weights = sum(usage.multiplied_weights() for usage in usages)
    nodes = [node for usage in usages for node in usage.nodes]
    positions = max((_positions(spec, signature.usual_sizes) for spec in signature.inputs), default=1)
    layers = sum(node.op_type == "Softmax" or "Attention" in node.op_type for node in nodes)
    width = (weights / _WEIGHTS_PER_LAYER_IN_WIDTHS_SQUARED / max(layers, 1)) ** 0.5
    heads = next(iter(side.numbers("num_attention_heads", "n_heads", "n_head")), 0) or width // _USUAL_HEAD_WIDTH + 1
    axes = dict(signature.axes)
    lengths = {str(spec.shape[-1]) for spec in signature.inputs if spec.role == "tokens"}
    for name in lengths:
        axes[name] = replace(
            axes[name],
            work_share=1 / len(lengths),
            pair_work=layers * (4 * width + _SOFTMAX_WORK_PER_SCORE * heads) / len(lengths),
            pair_bytes=4 * int(heads) * bool(layers),
        )
    call_work = _WORK_PER_CALL + _WORK_PER_NODE * len(nodes) + _WORK_PER_WEIGHT_READ * weights
    return replace(signature, axes=axes, work=(2 * weights + len(nodes)) * positions, call_work=call_work)


def _positions(spec: Input, sizes: Mapping[str, int]) -> float:
    shape = shape_of(spec, sizes)
    if spec.role in ("tokens", "mask", "segments", "positions"):
        return prod(shape)
    if spec.role == "waveform":
        return prod(shape) / _SAMPLES_PER_POSITION
    features = min(shape[1:], default=1) or 1
    return max(prod(shape) / features / (_PIXELS_PER_POSITION if len(shape) > 3 else 1), 1)
