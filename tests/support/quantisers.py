"""ONNX Runtime's quantisers and ours, each as a function from one file to another."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization as ort
from onnxruntime.quantization import matmul_nbits_quantizer as nbits

from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.passes.quantising.workbench import Workbench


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


def workbench_of(source, signature=None):
    """Our own quantiser, in this process. With a signature it can also run the graph."""
    bundle = Bundle(source.parent, (GraphSet.of(source),))
    program = bind_candidate(bundle, signature).programs[0] if signature else None
    return Workbench(bundle, program, signature, Path(tempfile.mkdtemp(dir=source.parent)))


def plain(source, target, recipe, workbench=None):
    workbench = workbench or workbench_of(source)
    workbench.write({each.key: each.ladder(recipe)[0] for each in workbench.facts()}, {source: target})
    return target
