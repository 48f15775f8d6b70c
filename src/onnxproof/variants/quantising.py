"""Dynamic int8 and weight-only 4-bit quantisation."""

from pathlib import Path

import onnx

_Q4_BLOCK = 32
_HIDDEN = "Unquantised"


def in_int8(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """Weights get a scale for each channel, and activations get theirs at run time."""
    from onnxruntime.quantization import quantize_dynamic

    target = scratch / "int8.onnx"
    quantize_dynamic(
        _with_tied_tables_hidden(model),
        target,
        per_channel=True,
        # With all 8 bits, x86 processors without VNNI saturate, and a pass here would not hold there.
        reduce_range=True,
        use_external_data_format=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # fused operators have no type inference
    )
    return _revealed(onnx.load(target))


def in_q4(model: onnx.ModelProto) -> onnx.ModelProto:
    """The weights of matrix products. Embedding tables and convolutions stay as they are."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(_with_tied_tables_hidden(model), block_size=_Q4_BLOCK)
    quantiser.model.replace_gemm_with_matmul()
    quantiser.process()
    quantiser.model.topological_sort()
    return _revealed(quantiser.model.model)


def _with_tied_tables_hidden(model: onnx.ModelProto) -> onnx.ModelProto:
    """An embedding table that also scores the next token stays in float32: rounding it costs more than all layers.

    Excluding its nodes is not enough, since the quantisers first give every Gemm a transposed copy of its weight.
    """
    nodes = model.graph.node
    tables = {node.input[0] for node in nodes if node.op_type == "Gather"}
    tied = {node.input[1] for node in nodes if node.op_type == "Gemm"} & tables
    for node in nodes:
        if not tied.isdisjoint(node.input):
            node.op_type = _HIDDEN + node.op_type
    return model


def _revealed(model: onnx.ModelProto) -> onnx.ModelProto:
    for node in model.graph.node:
        node.op_type = node.op_type.removeprefix(_HIDDEN)
    return model
