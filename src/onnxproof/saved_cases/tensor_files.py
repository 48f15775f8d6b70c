"""One array in one TensorProto file."""

from pathlib import Path

import numpy as np
import onnx

from onnxproof.comparison.arrays import read_arrays
from onnxproof.core.case import Array

_MARK = "saved by onnxproof"
_LARGEST_INLINE = 1 << 30  # protobuf cannot hold 2 GiB


def write_tensor(path: Path, name: str, array: Array) -> None:
    if array.nbytes <= _LARGEST_INLINE:
        tensor = onnx.numpy_helper.from_array(np.asarray(array), name)
    else:
        data = path.with_suffix(".data")
        array.tofile(data)
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.external_data.add(key="location", value=data.name)
    tensor.doc_string = _MARK
    path.write_bytes(tensor.SerializeToString())


def read_tensor(path: Path) -> Array:
    (array,) = read_arrays(path).values()
    return array.astype(object) if array.dtype.kind == "U" else array  # as runtimes give strings


def is_marked_as_ours(path: Path) -> bool:
    """For a file that `read_tensor` accepts."""
    return bool(onnx.TensorProto.FromString(path.read_bytes()).doc_string == _MARK)
