"""Runs the graphs with inner values made into outputs, and measures how large those get. It runs in a child process."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx

from onnxproof.core import graph_names as names
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.graph_walk import all_graphs, names_read
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Stepper
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession

Chooser = Callable[[onnx.GraphProto], Collection[str]]
LARGEST_FLOAT16 = float(np.finfo(np.float16).max)
SAFE_IN_FLOAT16 = LARGEST_FLOAT16 / 4  # other inputs may go further than the cases did
_INFINITE_BY_DESIGN = ("Log", "Div", "Reciprocal", "Exp")  # as in a logarithm of 0, or a sigmoid written out
_MASK_VALUE = -6e4


@dataclass(frozen=True)
class Call:
    """One run of one graph. The graph has no weights, and for a merged decoder it is the branch that ran."""

    path: Path
    graph: onnx.GraphProto
    values: Spooled
    on_cache: bool = False
    feeds: Arrays = field(default_factory=dict)

    def value(self, name: str) -> Array | None:
        return next(iter(self.values.output(name)), None)

    def nodes_behind(self, name: str, stop_at: Collection[str]) -> list[onnx.NodeProto]:
        """The nodes that compute a value from those in `stop_at`, in the graph's order."""
        wanted, found = {name}, []
        for node in reversed(self.graph.node):
            if not wanted.isdisjoint(node.output):
                found.append(node)
                wanted |= {each for each in names_read(node) if each not in stop_at}
        return found[::-1]


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    outputs: Spooled = field(default_factory=lambda: Spooled(()))


@dataclass(frozen=True)
class Recorder:
    """Runs a program with chosen inner values exposed. `spool` is where large values wait."""

    program: Program
    spool: Path

    def record(self, case: Case, choose: Chooser, optimised: bool = False) -> Recording:
        recording = Recording()
        stepper = Stepper(lambda path: _Exposed(path, choose, optimised, recording, self.spool))
        recording.outputs = Spooled.write(stepper.open(self.program).run(case), self.spool)
        recording.calls = [replace(call, feeds={}) for call in recording.calls]  # a long cache is too large to send
        return recording

    def each_call(self, cases: Sequence[Case], choose: Chooser) -> Iterator[tuple[Case, Call]]:
        """Each case's calls. It loads the graphs once, and forgets each call that it has handed on."""
        recording = Recording()
        stepper = Stepper(lambda path: _Exposed(path, choose, False, recording, self.spool)).open(self.program)
        for case in cases:
            for _ in stepper.run(case):
                yield from ((case, call) for call in recording.calls)
                recording.calls.clear()


def all_values(graph: onnx.GraphProto) -> set[str]:
    """All values but those that are computed from weights alone, which can be as large as they are."""
    varying = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if not varying.isdisjoint(names_read(node)):
            varying.update(filter(None, node.output))
    return varying


class _Exposed:
    def __init__(self, path: Path, choose: Chooser, optimised: bool, recording: Recording, spool: Path) -> None:
        self._path, self._choose, self._optimised = path, choose, optimised
        self._recording, self._spool = recording, spool
        self._opened: dict[bool, tuple[OnnxRuntimeSession, onnx.GraphProto, list[str]]] = {}

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        on_cache = bool(np.any(feeds.get(names.USE_CACHE_BRANCH, False)))
        if on_cache not in self._opened:
            self._opened[on_cache] = self._open(on_cache)
        session, graph, exposed = self._opened[on_cache]
        wanted = list(dict.fromkeys([*outputs, *exposed]))
        results = dict(zip(wanted, session.run(wanted, feeds), strict=True))
        arrays = ((name, value) for name, value in results.items() if isinstance(value, np.ndarray))
        floats = {name: value for name, value in arrays if value.dtype.kind == "f"}
        self._recording.calls.append(Call(self._path, graph, Spooled.write([floats], self._spool), on_cache, feeds))
        return [results[name] for name in outputs]

    def _open(self, on_cache: bool) -> tuple[OnnxRuntimeSession, onnx.GraphProto, list[str]]:
        model, path = branch_of(self._path, on_cache)
        graph = model.graph
        made = {name for node in graph.node for name in node.output}
        exposed = sorted(made & set(self._choose(graph)) & all_values(graph))
        plain = onnx.GraphProto()
        plain.CopyFrom(graph)
        declared = {value.name for value in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed if name not in declared)
        content = model.SerializeToString()
        return OnnxRuntimeSession(path, optimised=self._optimised, content=content), plain, exposed


def branch_of(path: Path, on_cache: bool) -> tuple[onnx.ModelProto, Path]:
    """The model, with one branch if it is a merged decoder, and the path beside which its weights are."""
    model, folder = _linked_to_its_weights(path)
    _inline_branch(model.graph, on_cache)
    return model, folder / path.name


def _linked_to_its_weights(path: Path) -> tuple[onnx.ModelProto, Path]:
    """The model and its folder. Weights inside the file become external data in it, so that they are not copied."""
    file = read_graph(path)
    real = {stored.path: stored.path.resolve() for stored in file.stored.values()}
    folder = Path(os.path.commonpath([each.parent for each in real.values()])) if real else path.parent
    for tensor in (tensor for graph in all_graphs(file.model.graph) for tensor in graph.initializer):
        if stored := file.stored.get(tensor.name):
            tensor.ClearField("external_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=real[stored.path].relative_to(folder).as_posix())
            tensor.external_data.add(key="offset", value=str(stored.offset))
    return file.model, folder


def _inline_branch(graph: onnx.GraphProto, on_cache: bool) -> None:
    """Replace a merged decoder's If with one branch, since a value inside it cannot be an output."""
    if len(graph.node) != 1 or graph.node[0].op_type != "If" or graph.node[0].input[0] != names.USE_CACHE_BRANCH:
        return
    choice = onnx.NodeProto()
    choice.CopyFrom(graph.node.pop())
    branch = next(each.g for each in choice.attribute if each.name == ("then_branch" if on_cache else "else_branch"))
    graph.node.extend(branch.node)
    graph.initializer.extend(branch.initializer)
    pairs = zip((value.name for value in branch.output), choice.output, strict=True)
    graph.node.extend(onnx.helper.make_node("Identity", [inner], [outer]) for inner, outer in pairs if inner != outer)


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
    """The large values, largest first, and among infinite ones the earliest. Masks, large on purpose, are left out.

    The CPU provider computes most float16 operators in float32, so outputs that agree there do not show that the values
    between them fit in float16.
    """
    found: dict[tuple[str, str], LargeValue] = {}
    for case, call, measured in _measured(recorder, cases):
        spans = _of_small_constants(call.graph) | measured
        for node in call.graph.node:
            peak, key = _own_peak(node, spans), (call.path.name, node.name or node.output[0])
            if peak > (found[key].peak if key in found else SAFE_IN_FLOAT16):
                found[key] = LargeValue(*key, case.name, peak)
    return sorted(found.values(), key=lambda each: -each.peak)


def _own_peak(node: onnx.NodeProto, spans: Mapping[str, Span]) -> float:
    """The peak of the node's float16 results, unless it only passes on a mask or an infinity."""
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
