"""Runs graphs only as far as the value that equals the output of the original's first layers. It runs in a child."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import numpy as np
import onnx

from onnxproof.core import graph_names as names
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.graph_walk import names_read
from onnxproof.graphs.program import Program, Stage
from onnxproof.graphs.recording import Call, Recorder, all_values, branch_of
from onnxproof.graphs.stepper import Stepper
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession


@dataclass(frozen=True)
class Cut:
    """The value at which each graph ends: by its file, and whether a merged one is on its cache.

    `carried` has the outputs for the states that are still needed, each with the output that gives it.
    """

    ends: Mapping[tuple[Path, bool], str]
    carried: Mapping[str, str]


def find_cut(recorder: Recorder, case: Case, desired: Spooled) -> Cut | None:
    """By values, since names and modules differ from one exporter to the next. None if no value has the right shape."""
    program = recorder.program
    paths = {stage.graph.path for stage in program.stages if not stage.prepares}
    encoder = program.stage("once")
    encoded = {port.name for port in encoder.graph.outputs.values()} if encoder else set()

    def choose(graph: onnx.GraphProto) -> set[str]:
        """Nothing of an encoder before the graph to cut: on audio, its values are huge."""
        return all_values(graph) if encoded.isdisjoint(value.name for value in graph.output) else set()

    closest: dict[tuple[Path, bool], tuple[float, str, Call]] = {}
    calls = [call for call in recorder.record(case, choose).calls if call.path in paths]
    for call in calls:
        best = closest.get((call.path, call.on_cache), (inf, "", call))
        for name in (name for node in call.graph.node for name in node.output):
            if (error := _least_error(call.value(name), desired.output(names.FIRST_LAYERS))) < best[0]:
                best = error, name, call
        closest[call.path, call.on_cache] = best
        call.values.discard()
    if not all(name for _, name, _ in closest.values()):
        return None
    nodes = [node for _, name, call in closest.values() for node in call.nodes_behind(name, ())]
    ends = {key: name for key, (_, name, _) in closest.items()}
    return Cut(ends, _carried(program, nodes) if case.steps else {})


def _carried(program: Program, nodes: Sequence[onnx.NodeProto]) -> dict[str, str]:
    """A graph may take the length of its cache from any layer's. One that is left then stands in for it."""
    ports = {name: port.name for graph in program.graphs for name, port in (graph.inputs | graph.outputs).items()}
    used = {name for node in nodes if node.op_type != "Shape" for name in names_read(node)}
    measured = {name for node in nodes for name in names_read(node)} - used
    left = [state for state in program.states if ports[state.input] in used]
    by_shape = {state.first_row_shape: ports[state.output] for state in left}
    stood_in = (
        state for state in program.states if ports[state.input] in measured and state.first_row_shape in by_shape
    )
    carried = {ports[state.output]: ports[state.output] for state in left}
    return carried | {ports[state.output]: by_shape[state.first_row_shape] for state in stood_in}


def run_cut(recorder: Recorder, cut: Cut, case: Case) -> Spooled:
    whole = recorder.program
    stages = tuple(stage if stage.prepares else _giving_its_end(stage) for stage in whole.stages)
    program = replace(whole, stages=stages, per_token=(names.FIRST_LAYERS,) if whole.per_token else ())
    ending = {stage.graph.path: stage for stage in stages if not stage.prepares}
    stepper = Stepper(lambda path: _CutGraph(ending[path], cut) if path in ending else OnnxRuntimeSession(path))
    return Spooled.write(stepper.open(program).run(case), recorder.spool)


def reading(program: Program, case: Case) -> Program:
    """The encoder by itself, if it is what reads the case's long axis."""
    encoder = program.stage("once")
    if encoder and not program.stage("embed") and case.first_layers_of != names.DECODER_LENGTH:
        return Program(program.name, (replace(encoder, when="every"),))
    return program


def _least_error(value: Array | None, steps: Sequence[Array]) -> float:
    alike = (step for step in steps if value is not None and value.shape == step.shape)
    return min((float(np.abs(step - value).sum()) for step in alike), default=inf)


def _giving_its_end(stage: Stage) -> Stage:
    """The end of the cut graph takes the place of its first output."""
    return replace(stage, outputs={next(iter(stage.outputs)): names.FIRST_LAYERS})


class _CutGraph:
    """A session of the nodes that the end depends on. Outputs that were cut off come back empty."""

    def __init__(self, stage: Stage, cut: Cut) -> None:
        self._path, self._cut = stage.graph.path, cut
        self._replaced = stage.graph.outputs[next(iter(stage.outputs))].name
        self._opened: dict[bool, tuple[OnnxRuntimeSession, Collection[str]]] = {}

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        on_cache = bool(np.any(feeds.get(names.USE_CACHE_BRANCH, False)))
        wanted = {self._replaced: self._cut.ends[self._path, on_cache]}
        wanted |= {name: self._cut.carried[name] for name in outputs if name in self._cut.carried}
        ends = list(dict.fromkeys(wanted.values()))
        if on_cache not in self._opened:
            self._opened[on_cache] = self._open(on_cache, ends)
        session, read = self._opened[on_cache]
        values = session.run(ends, {name: feeds[name] for name in feeds if name in read})
        results = dict(zip(ends, values, strict=True))
        return [results[wanted[name]] if name in wanted else np.zeros(0) for name in outputs]

    def _open(self, on_cache: bool, ends: Collection[str]) -> tuple[OnnxRuntimeSession, Collection[str]]:
        model, path = branch_of(self._path, on_cache)
        whole, read, nodes = model.graph, set(ends), []
        for node in reversed(whole.node):
            if not read.isdisjoint(node.output):
                nodes.append(node)
                read |= names_read(node)
        known = read | {name for node in nodes for name in node.output}
        graph = onnx.helper.make_graph(
            nodes[::-1],
            whole.name,
            [value for value in whole.input if value.name in read],
            [onnx.ValueInfoProto(name=name) for name in ends],
            [tensor for tensor in whole.initializer if tensor.name in read],
            value_info=[value for value in whole.value_info if value.name in known],
        )
        model.graph.CopyFrom(graph)
        return OnnxRuntimeSession(path, content=model.SerializeToString()), read
