"""How large a graph's inner values get. Everything here runs in a child process.

The CPU provider computes most float16 operators in float32, so outputs that agree there do not show that the values
between them fit in float16.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from onnxproof.core.case import Case
from onnxproof.graphs.recording import Call, Recorder, all_values

LARGEST_FLOAT16 = float(np.finfo(np.float16).max)
SAFE_IN_FLOAT16 = LARGEST_FLOAT16 / 4  # other inputs may go further than the cases did
_INFINITE_BY_DESIGN = ("Log", "Div", "Reciprocal", "Exp")  # as in a logarithm of 0, or a sigmoid written out
_MASK_VALUE = -6e4


@dataclass(frozen=True)
class Span:
    low: float
    high: float
    is_half: bool = False

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)


@dataclass(frozen=True)
class LargeValue:
    """A node whose float16 result is near the end of the range, or infinite."""

    graph: str
    node: str
    case: str
    peak: float


def measure_peaks(recorder: Recorder, cases: Sequence[Case]) -> dict[Path, dict[str, float]]:
    """The largest magnitude of each value of each graph."""
    peaks: dict[Path, dict[str, float]] = {}
    for _, call, spans in _measured(recorder, cases):
        known = peaks.setdefault(call.path, {})
        known |= {name: max(span.peak, known.get(name, 0.0)) for name, span in spans.items()}
    return peaks


def find_large_values(recorder: Recorder, cases: Sequence[Case]) -> list[LargeValue]:
    """Largest first, and among infinite ones the earliest. Masks are large on purpose, and are left out."""
    found: dict[tuple[str, str], LargeValue] = {}
    for case, call, measured in _measured(recorder, cases):
        spans = _of_small_constants(call.graph) | measured
        for node in call.graph.node:
            peak, key = _own_peak(node, spans), (call.path.name, node.name or node.output[0])
            if peak > (found[key].peak if key in found else SAFE_IN_FLOAT16):
                found[key] = LargeValue(*key, case.name, peak)
    return sorted(found.values(), key=lambda each: -each.peak)


def _own_peak(node: onnx.NodeProto, spans: Mapping[str, Span]) -> float:
    """Of the node's float16 results, unless it only passes on a mask or an infinity."""
    read = [spans[name] for name in node.input if name in spans]
    made = [spans[name] for name in node.output if name in spans and spans[name].is_half]
    if not made or not read or node.op_type in _INFINITE_BY_DESIGN or any(each.high == np.inf for each in read):
        return 0.0
    is_masked = any(each.low <= _MASK_VALUE for each in read)
    return max(each.high if is_masked else each.peak for each in made)


def _of_small_constants(graph: onnx.GraphProto) -> dict[str, Span]:
    tensors = {each.name: each for each in graph.initializer if each.data_location != onnx.TensorProto.EXTERNAL}
    tensors |= {node.output[0]: each.t for node in graph.node for each in node.attribute if each.HasField("t")}
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    arrays = {name: onnx.numpy_helper.to_array(each) for name, each in tensors.items() if each.data_type in floats}
    spans = {name: Span(float(each.min(initial=0)), float(each.max(initial=0))) for name, each in arrays.items()}
    varying = all_values(graph)
    for node in graph.node:  # what is computed from constants alone is not measured
        if node.output[0] not in varying and (read := [spans[name] for name in node.input if name in spans]):
            spans.setdefault(node.output[0], Span(min(each.low for each in read), max(each.high for each in read)))
    return spans


def _measured(recorder: Recorder, cases: Sequence[Case]) -> Iterator[tuple[Case, Call, dict[str, Span]]]:
    for case, call in recorder.each_call(cases, all_values):
        spans = {}
        for name in call.values.steps[0]:
            value = call.values.output(name)[0]
            wide = np.asarray(value, np.float32)  # NumPy reduces float16 ten times slower
            low, high = (float(each.reduce(wide, axis=None, initial=0)) for each in (np.fmin, np.fmax))
            spans[name] = Span(low, high, value.dtype == np.float16)
        call.values.discard()
        yield case, call, spans
