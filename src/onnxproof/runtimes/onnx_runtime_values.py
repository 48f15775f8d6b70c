"""Hands ONNX Runtime the tensors that its Python binding does not convert, such as bfloat16 and int4, as bytes."""

import ctypes
from math import prod
from typing import Any

import numpy as np
import onnx

from onnxproof.core.case import Array
from onnxproof.core.values import is_narrow, stored_bits


def to_ort_value(onnxruntime: Any, array: Array) -> Any:
    if not is_narrow(array.dtype):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    tensor = onnx.numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if array.size:
        ctypes.memmove(value.data_ptr(), tensor.raw_data, min(len(tensor.raw_data), value.tensor_size_in_bytes()))
    return value


def from_ort_value(value: Any) -> Array:
    kind, shape = value.element_type(), value.shape()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
    if not is_narrow(dtype):
        return np.array(value.numpy())
    size = -(-prod(shape) * stored_bits(dtype) // 8)
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=kind, dims=shape, raw_data=data))
