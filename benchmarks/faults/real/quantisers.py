"""ONNX Runtime's quantisers, as a publisher calls them. Each reads one graph file and writes another."""

from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from transformers import AutoTokenizer

from .texts import SENTENCES


def int8(source: Path, target: Path) -> None:
    quantization.quantize_dynamic(source, target, per_channel=True, reduce_range=True)


def uint8(source: Path, target: Path) -> None:
    """With a zero point for each column."""
    quantization.quantize_dynamic(source, target, per_channel=True, weight_type=QuantType.QUInt8)


def q4(source: Path, target: Path) -> None:
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=False)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def qdq(source: Path, target: Path) -> None:
    """Static, for the operands of the products with a weight. Quantising their results too costs much accuracy."""
    graph = onnx.load(source).graph
    weights = {tensor.name for tensor in graph.initializer}
    quantization.quantize_static(
        source,
        target,
        _Sentences(source.parent),
        nodes_to_quantize=[node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights],
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,
        activation_type=QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )


class _Sentences(quantization.CalibrationDataReader):
    def __init__(self, folder: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        self._feeds = (dict(tokenizer(text, return_tensors="np", return_token_type_ids=False)) for text in SENTENCES)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)
