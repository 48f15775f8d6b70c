"""A second opinion on a pass, with none of onnxproof's code: ONNX Runtime against PyTorch, at other sizes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.coverage.cross_check import DisagreementError
from benchmarks.operators.rows import Row

_LIMIT = 1e-3  # of the largest value
_SIZES = (
    {"batch": 5, "length": 37, "other": 9, "depth": 7, "height": 23, "width": 10},
    {"batch": 1, "length": 10, "other": 31, "depth": 4, "height": 7, "width": 29},
)


def cross_check(row: Row, path: Path) -> float:
    """The largest difference, over the largest value."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    torch.manual_seed(1)
    torch.backends.mha.set_fastpath_enabled(False)  # it leaves other values under padding
    errors = []
    for sizes in _SIZES:
        tensors = dict(zip(row.inputs, row.draw(sizes), strict=True))
        with torch.no_grad():
            desired = list(_arrays(row.module(*tensors.values())))
        try:
            actual = session.run(None, {each.name: tensors[each.name].numpy() for each in session.get_inputs()})
        except Exception as error:
            raise DisagreementError(f"The graph refuses other sizes: {error}") from error
        if (shapes := [each.shape for each in actual]) != (wanted := [each.shape for each in desired]):
            raise DisagreementError(f"The outputs have the shapes {shapes}, not {wanted}")
        for index, (ours, theirs) in enumerate(zip(actual, desired, strict=True)):
            errors.append(np.abs(ours - theirs).max(initial=0) / np.abs(theirs).max(initial=1e-30))
            if not errors[-1] <= _LIMIT:
                raise DisagreementError(f"Output {index} differs by {errors[-1]:.1e} of its largest value")
    return float(max(errors))


def _arrays(result: Any) -> Iterator[Any]:
    if isinstance(result, torch.Tensor):
        yield result.double().numpy()
    else:
        for each in result:
            yield from _arrays(each)
