"""Dynamic int8 and weight-only 4-bit quantisation."""

from pathlib import Path

import numpy as np
import onnx

from onnxproof.core.graph_walk import all_nodes

_Q4_BLOCK = 32
_LARGEST_INT8 = 127
_FEW_CHANNELS = 4  # first and depthwise layers: small, and the most sensitive
_HIDDEN = "Unquantised"


def in_int8(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    """The model in dynamic int8. Weights get a scale for each channel, and activations get theirs at run time."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    target = scratch / "int8.onnx"
    # The quantiser's own convolution has one scale for all channels. It ruins a ResNet, and is slower than float32.
    for node in all_nodes(model.graph):
        if node.op_type == "Conv":
            node.op_type = _HIDDEN + node.op_type
    quantize_dynamic(
        _with_tied_tables_hidden(model),
        target,
        per_channel=True,
        # With signed weights, x86 processors without VNNI saturate, and a pass here would not hold there.
        weight_type=QuantType.QUInt8,
        use_external_data_format=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # fused operators have no type inference
    )
    return _with_int8_kernels(_revealed(onnx.load(target)))


def _with_int8_kernels(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its kernels stored in int8, with a scale for each channel. Convolutions stay in float32."""
    graph = model.graph
    kernels = {node.input[1] for node in graph.node if node.op_type in ("Conv", "FusedConv")}
    floats = (each for each in graph.initializer if each.name in kernels and each.data_type == each.FLOAT)
    for tensor in [each for each in floats if each.dims[1] > _FEW_CHANNELS]:
        name, values = tensor.name, onnx.numpy_helper.to_array(tensor)
        scales = abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True) / np.float32(_LARGEST_INT8)
        scales[scales < np.finfo(np.float32).tiny] = 1
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.round(values / scales).astype(np.int8), f"{name}_quantized"))
        graph.initializer.append(onnx.numpy_helper.from_array(scales.ravel(), f"{name}_scale"))
        stored = [tensor.name, f"{name}_scale"]
        graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", stored, [name], f"{name}_dequantize", axis=0))
    return model


def in_q4(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the weights of matrix products in 4 bits. Embedding tables and convolutions stay as they are."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(_with_tied_tables_hidden(model), block_size=_Q4_BLOCK)
    quantiser.model.replace_gemm_with_matmul()
    quantiser.process()
    quantiser.model.topological_sort()
    return _revealed(quantiser.model.model)


def _with_tied_tables_hidden(model: onnx.ModelProto) -> onnx.ModelProto:
    """Hide the readers of an embedding table that also scores the next token: rounding it costs more than all layers.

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
    for node in all_nodes(model.graph):
        node.op_type = node.op_type.removeprefix(_HIDDEN)
    return model
