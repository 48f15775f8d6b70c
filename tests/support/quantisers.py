"""ONNX Runtime's quantisers, each as a function from one file to another."""

import numpy as np
import onnx
from onnxruntime import quantization as ort
from onnxruntime.quantization import matmul_nbits_quantizer as nbits


class _Samples(ort.CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def dynamic(source, target, **options):
    ort.quantize_dynamic(source, target, **options)
    return target


def static(source, target, samples, **options):
    ort.quantize_static(source, target, _Samples(samples), **options)
    return target


def in_blocks(source, target, **options):
    quantiser = nbits.MatMulNBitsQuantizer(onnx.load(source), **({"block_size": 32} | options))
    quantiser.process()
    quantiser.model.topological_sort()
    onnx.save(quantiser.model.model, target)
    return target


def change_tensor(path, name, change):
    """Replace an initializer with what `change` makes of a copy of it, in place or as its result."""
    model = onnx.load(path)
    tensor = next(each for each in model.graph.initializer if each.name == name)
    values = onnx.numpy_helper.to_array(tensor).copy()
    changed = change(values)
    tensor.CopyFrom(
        onnx.numpy_helper.from_array(np.asarray(values if changed is None else changed, values.dtype), name)
    )
    onnx.save(model, path)
    return path
