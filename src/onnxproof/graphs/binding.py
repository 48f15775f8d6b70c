"""Pairs a graph's tensors with the original's, and says how, or what keeps them from being paired."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Finding, Kind
from onnxproof.core.signature import Input
from onnxproof.core.tasks import COMMON_TASKS
from onnxproof.core.text import some_of
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import Matching, Wanted, is_state, match_ports, usual_name
from onnxproof.graphs.program import FILLED_IN, BoundGraph, Port

_MOST_LISTED = 6
_SOLE = "as the only candidate"


@dataclass(frozen=True)
class Expected:
    """What can be fed to a graph, and what it must and may give. `synonyms` are other names for any of them."""

    inputs: Sequence[Input]
    outputs: Sequence[str]
    optional_outputs: Sequence[str] = ()
    cached: bool = False
    synonyms: Mapping[str, str] = field(default_factory=dict)
    sufficient_outputs: Sequence[str] = ()  # any one of them will do, from another exporter

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]


@dataclass(frozen=True)
class Binding:
    graph: BoundGraph
    findings: list[Finding]
    notes: list[str]
    spare_outputs: list[str]


def bind(graph: GraphFile, expected: Expected, name_map: Mapping[str, str]) -> Binding:
    """Raises OnnxproofError where only the user can say which tensor is which."""
    takes = Wanted([*expected.input_names, *FILLED_IN], names.PAST, expected.synonyms)
    gives = Wanted([*expected.outputs, *expected.optional_outputs], names.PRESENT, expected.synonyms)
    inputs = match_ports(graph, graph.inputs, takes, name_map)
    outputs = match_ports(graph, graph.outputs, gives, name_map)
    _refuse_displaced_input(inputs)
    if not graph.is_ours:
        if given := [name for name in expected.sufficient_outputs if name in outputs.bound]:
            expected = replace(expected, outputs=given)
        _bind_sole(inputs, expected.input_names)
        _bind_sole(outputs, expected.outputs)
        _refuse_to_guess(graph, inputs, outputs, expected)
    bound = BoundGraph(graph.path, inputs.bound, outputs.bound, graph.is_ours)
    if not graph.is_ours:
        bound = _with_channels_first(bound, expected.inputs)
    notes = [f"{graph.path.name}: {note}" for note in _notes(bound, inputs, outputs)]
    findings = list(_faults(graph, inputs, outputs, expected))
    return Binding(bound, findings, notes, [port.name for port in outputs.unbound])


def _refuse_displaced_input(inputs: Matching) -> None:
    for port in inputs.unbound:
        if rival := inputs.bound.get(port.name):
            raise OnnxproofError(
                f"--map binds {rival.name} to {port.name}, which leaves the graph's own input {port.name} unfed. "
                "Map that one too."
            )


def _bind_sole(matching: Matching, wanted: Sequence[str]) -> None:
    if len(wanted) == 1 and len(matching.unknown) == 1:
        matching.add(matching.unknown[0], wanted[0], _SOLE)


def _refuse_to_guess(graph: GraphFile, inputs: Matching, outputs: Matching, expected: Expected) -> None:
    """A right graph under other names must not fail, and the order of its tensors proves nothing."""
    unfed = [spec for spec in expected.inputs if spec.name not in inputs.bound]
    doubtful = [port.name for port in inputs.unknown if any(_could_be(port, spec) for spec in unfed)]
    caches = [port.name for port in inputs.unknown if expected.cached and len(port.shape or ()) > 2]
    doubts = [
        ("input", doubtful, [spec.name for spec in unfed]),
        ("input", caches, [f"{names.PAST}.0.key", f"{names.PAST}.0.value"]),
        ("output", [port.name for port in outputs.unknown], outputs.missing(expected.outputs)),
    ]
    doubts = [doubt for doubt in doubts if all(doubt)]
    if doubts:
        sides = (f"the {side}s {_listed(theirs)} could be {_listed(ours)}" for side, theirs, ours in doubts)
        flags = _map_flags([pair for _, theirs, ours in doubts for pair in zip(theirs, ours, strict=False)])
        raise OnnxproofError(
            f"The names in {graph.path} do not say which tensor is which: {'; '.join(sides)}. "
            f"Bind them with --map ONNX_NAME=NAME. If they are in the original's order, that is: {flags}"
        )


def _could_be(port: Port, spec: Input) -> bool:
    same_kind = spec.role == "mask" or ("float" in port.dtype) == ("float" in spec.dtype)
    return same_kind and (port.shape is None or not spec.shape or len(port.shape) == len(spec.shape))


def _with_channels_first(graph: BoundGraph, specs: Sequence[Input]) -> BoundGraph:
    turned = {}
    for spec in (spec for spec in specs if spec.role == "pixels" and len(spec.shape) == 4):
        port, channels = graph.inputs.get(spec.name), spec.shape[1]
        if port and port.shape and len(port.shape) == 4 and port.shape[3] == channels != port.shape[1]:
            rows, height, width, _ = port.shape
            turned[spec.name] = replace(port, shape=(rows, channels, height, width))
    return replace(graph, inputs=graph.inputs | turned, channels_last=tuple(turned))


def _notes(graph: BoundGraph, inputs: Matching, outputs: Matching) -> Iterator[str]:
    for side, matching, prefix in (("input", inputs, names.PAST), ("output", outputs, names.PRESENT)):
        for reason in dict.fromkeys(matching.reasons.values()):
            renamed = {name: matching.meanings[name] for name, why in matching.reasons.items() if why == reason}
            entries = [name for name, meaning in renamed.items() if is_state(meaning, prefix)]
            for name in (name for name in renamed if name not in entries[1:]):
                rest = f", and {len(entries) - 1} more of the cache likewise" if name in entries and entries[1:] else ""
                yield f"the {side} {name} was bound to {renamed[name]} {reason}{rest}."
    for name in graph.channels_last:
        yield f"the input {graph.inputs[name].name} has its channels last, so it was fed transposed images."


def _faults(graph: GraphFile, inputs: Matching, outputs: Matching, expected: Expected) -> Iterator[Finding]:
    def fault(kind: Kind, message: str, output: str | None = None) -> Finding:
        return Finding(kind=kind, message=f"{graph.path.name} {message}", output=output, graph=graph.path.name)

    if extra := [port.name for port in inputs.unbound]:
        hint = _map_hint(inputs, inputs.missing(expected.input_names))
        taken = _listed(expected.input_names)
        yield fault("input_count", f"needs {_listed(extra)}, which the original does not take ({taken}).{hint}")
    given = [port.name for port in graph.outputs]
    if missing := outputs.missing(expected.outputs):
        kind: Kind = "output_count" if len(given) < len(expected.outputs) else "output_mismatch"
        hint = _map_hint(outputs, missing) or _task_hint(given, expected.outputs)
        yield fault(kind, f"lacks the output {_listed(missing)}. It gives {_listed(given)}.{hint}", missing[0])
    elif graph.is_ours and not outputs.reasons and given[: len(expected.outputs)] != list(expected.outputs):
        yield fault("output_mismatch", f"gives its outputs in another order than {_listed(expected.outputs)}.")


def _map_hint(matching: Matching, missing: Sequence[str]) -> str:
    renamed = [port for port in matching.unbound if port in matching.unknown or usual_name(port.name) in missing]
    pairs = list(zip((port.name for port in renamed), missing, strict=False))
    return f" If it was renamed on purpose, give {_map_flags(pairs)}" if pairs else ""


def _task_hint(given: Sequence[str], wanted: Sequence[str]) -> str:
    usual = {usual_name(name) for name in given}
    tasks = [
        name
        for name, task in COMMON_TASKS.items()
        if set(task.outputs) <= usual and not set(task.outputs) <= set(wanted)
    ]
    if not tasks:
        return ""
    if len(tasks) == 1:
        return f" If it was exported for {tasks[0]}, give --task {tasks[0]}."
    return " If it was exported for another task, name that with --task."


def _map_flags(pairs: Sequence[tuple[str, str]]) -> str:
    return " ".join(f"--map {shlex.quote(f'{theirs}={ours}')}" for theirs, ours in pairs)


def _listed(tensors: Sequence[str]) -> str:
    return some_of(tensors, _MOST_LISTED)
