"""Runs a graph on onnx's ReferenceEvaluator, which follows the specification in NumPy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_dynamic_quantize_linear

from onnxproof.core.case import Array, Arrays
from onnxproof.core.values import boxed
from onnxproof.runtimes.linked_model import load_linked


class Erf(OpRun):
    """Erf in any type. The evaluator's own rounds to float32, and it finds a replacement by the class's name."""

    def _run(self, x: Array) -> tuple[Array]:
        return (np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape).astype(x.dtype),)


class DynamicQuantizeLinear(op_dynamic_quantize_linear.DynamicQuantizeLinear):
    """Also of no values, as an expert gets that no token chose. The evaluator's own needs a largest one."""

    def _run(self, x: Array) -> Any:
        own: Any = super()._run
        return own(x) if x.size else (x.astype(np.uint8), np.ones((), x.dtype), np.zeros((), np.uint8))


class ReferenceSession:
    def __init__(self, path: Path) -> None:
        model, real_path = load_linked(path)
        onnx.load_external_data_for_model(model, str(real_path.parent))
        self._declared = {output.name: output.type.tensor_type.elem_type for output in model.graph.output}
        self._evaluator = ReferenceEvaluator(model, new_ops=[Erf, DynamicQuantizeLinear])

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        with np.errstate(all="ignore"):
            results = self._evaluator.run(list(outputs), feeds)
        return [self._as_declared(name, boxed(result)) for name, result in zip(outputs, results, strict=True)]

    def _as_declared(self, name: str, result: Array) -> Array:
        """The result in its declared type, since NumPy widens some that ONNX does not."""
        if not self._declared[name]:
            return result
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self._declared[name])
        return result.astype(dtype, copy=False) if dtype.kind == result.dtype.kind else result
