"""Dynamic int8 and weight-only 4-bit quantisation."""

from pathlib import Path

import onnx

_Q4_BLOCK = 32


def in_int8(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """Weights get a scale for each channel, and activations get theirs at run time."""
    from onnxruntime.quantization import quantize_dynamic

    target = scratch / "int8.onnx"
    quantize_dynamic(
        model,
        target,
        per_channel=True,
        # With all 8 bits, x86 processors without VNNI saturate, and a pass here would not hold there.
        reduce_range=True,
        use_external_data_format=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # fused operators have no type inference
    )
    return onnx.load(target)


def in_q4(model: onnx.ModelProto) -> onnx.ModelProto:
    """The weights of matrix products. Embedding tables and convolutions stay as they are."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(model, block_size=_Q4_BLOCK)
    quantiser.model.replace_gemm_with_matmul()
    quantiser.process()
    quantiser.model.topological_sort()
    result: onnx.ModelProto = quantiser.model.model
    return result
