"""Runs a program on a case, as a client would run its graphs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

import numpy as np

from onnxproof.core.case import Array, Arrays, Case, EncoderMemo
from onnxproof.core.graph_names import CROSS_ATTENTIONS, LOGITS_TO_KEEP
from onnxproof.core.signature import Media
from onnxproof.core.values import is_container
from onnxproof.graphs.media_feeds import FEATURE_ROWS, encoder_calls
from onnxproof.graphs.program import (
    LOGIT_COLUMNS,
    CaseInput,
    Moment,
    Program,
    Stage,
    filled_in,
    last_real_columns,
    main_input,
)
from onnxproof.processes.spool import Misdeclared, Spooled
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.session import Opener, Session

if TYPE_CHECKING:  # pydantic is slow to import
    from onnxproof.core.report import BrowserRun

_FEWEST_TIMED_RUNS, _MOST_TIMED_RUNS = 3, 15
_ENOUGH_SECONDS = 1.0
_Shape = tuple[int | str | None, ...]


class Runner(Protocol):
    """What runs cases in a runtime's process."""

    misdeclared: list[Misdeclared]
    browser: "BrowserRun | None"

    def open(self, program: Program) -> "Runner": ...

    def run(self, case: Case) -> Iterator[Arrays]: ...

    def clock(self) -> float:
        """Seconds that pass while it runs."""
        ...


class Stepper:
    """The one runner of graphs. It holds the sessions of one program at a time."""

    def __init__(self, open_session: Opener) -> None:
        self._open_session = open_session
        self._sessions: dict[Path, Session] = {}
        self._memos: dict[Path, EncoderMemo[Arrays]] = defaultdict(EncoderMemo)
        self.misdeclared: list[Misdeclared] = []  # in the latest case
        self.browser: BrowserRun | None = None

    def open(self, program: Program) -> "Stepper":
        self._program = program
        paths = [graph.path for graph in program.graphs]
        self._sessions = {path: session for path, session in self._sessions.items() if path in paths}
        for path in paths:
            if path not in self._sessions:
                self._sessions[path] = self._open_session(path)
        return self

    def run(self, case: Case) -> Iterator[Arrays]:
        """The outputs of each step. Those of the stages that run once come with the first."""
        program, results, self.misdeclared = self._program, Arrays(), []
        for stage in program.stages:
            if stage.media:
                results |= self._encoded(stage, stage.media, case)
            elif stage.when == "once":
                results |= self._once(stage, case, results)
        state, early = Arrays(), results
        for span in case.spans(program.tokens) if program.tokens else [slice(0, 0)]:
            yield early | self._step(case, span, results, state)
            early = {}
            if case.made_up and not span.start:
                carried = (each for each in program.states if each.input in state)
                state |= {each.input: each.lengthened(state[each.input], case) for each in carried}

    def remarks(self) -> list[str]:
        """What an accelerator left to the CPU, for each open graph."""
        return [each.remark for each in self._sessions.values() if isinstance(each, OnnxRuntimeSession)]

    def clock(self) -> float:
        return perf_counter()

    def _generates(self, case: Case) -> bool:
        """Whether only the last token's logits are asked for."""
        return bool(case.steps) and not case.real

    def _once(self, stage: Stage, case: Case, results: Arrays) -> Arrays:
        read = [feed.name for feed in stage.feeds.values() if isinstance(feed, CaseInput) and feed.name in case.inputs]
        moment = Moment(case.inputs, results)
        return self._memos[stage.graph.path].recall(case, read, lambda: self._call(stage, moment, {}))

    def _encoded(self, stage: Stage, media: Media, case: Case) -> Arrays:
        calls = encoder_calls(stage, media, case.inputs)
        results = [each for inputs in calls for each in self._once(stage, replace(case, inputs=inputs), {}).values()]
        if not results:
            return {}
        rows = np.concatenate([each.reshape(-1, each.shape[-1]) for each in results])
        return {FEATURE_ROWS: rows, media.features: rows[:, : media.width]}

    def _step(self, case: Case, span: slice, results: Arrays, state: Arrays) -> Arrays:
        program = self._program
        if whole := program.stage("every"):
            outputs = self._call(whole, Moment(case.inputs, results, slice(0, span.stop)), {})
            new = {name: np.split(outputs[name], [span.start], _token_axis(name))[1] for name in program.per_token}
            return outputs | new
        pieces, start = [], span.start
        while start < span.stop:
            stage = program.stage("step" if start else "prompt")
            assert stage
            stop = start + 1 if stage.takes_one_token(case.inputs) else span.stop
            moment = Moment(case.inputs, results, slice(start, stop), generates=self._generates(case))
            outputs = self._call(stage, moment, state)
            pieces.append(outputs | _logit_columns(stage, moment, outputs))
            start = stop
        if len(pieces) == 1:
            return pieces[0]
        joined = {name: np.concatenate([x[name] for x in pieces], _token_axis(name)) for name in program.per_token}
        return pieces[0] | joined

    def _call(self, stage: Stage, moment: Moment, state: Arrays) -> Arrays:
        """Run one graph, and bring `state` up to date."""
        graph = stage.graph
        if not stage.prepares and (table := self._program.stage("embed")):
            moment = replace(moment, results={**moment.results, **self._call(table, moment, {})})
        feeds = feeds_for(self._program, stage, moment, state)
        values = self._sessions[graph.path].run([port.name for port in graph.outputs.values()], feeds)
        outputs = dict(zip(graph.outputs, values, strict=True))
        placeholders = {each.output for each in self._program.states if each.update == "keep" and each.input in state}
        is_asked_for_more = LOGITS_TO_KEEP in graph.inputs and not moment.generates
        for name, port in graph.outputs.items():
            declared = _with_asked_length(port.shape) if name == "logits" and is_asked_for_more else port.shape
            if declared and name not in placeholders and _contradicts(outputs[name], declared):
                self.misdeclared.append(Misdeclared(graph.path.name, port.name, declared, outputs[name].shape))
        for each in self._program.states:
            if each.output in outputs and not (each.update == "keep" and each.input in state):
                state[each.input] = outputs[each.output]
        return {result: outputs[name] for name, result in stage.outputs.items()}


def _token_axis(output: str) -> int:
    return 2 if output.startswith(CROSS_ATTENTIONS) else 1


def _logit_columns(stage: Stage, moment: Moment, outputs: Arrays) -> Arrays:
    """Which tokens the logits are for, if the graph may give fewer than all, and does."""
    count, logits = moment.tokens.stop - moment.tokens.start, outputs.get("logits")
    may_give_one = stage.logits == "last" or (stage.logits != "all" and moment.generates)
    if not may_give_one or count == 1 or logits is None or logits.shape[1:2] != (1,):
        return {}
    mask = stage.feeds["attention_mask"].value(moment) if stage.logits == "asked_real" else None
    columns = np.full(len(logits), count - 1) if mask is None else last_real_columns(mask[:, -count:])
    return {LOGIT_COLUMNS: columns}


def _with_asked_length(declared: _Shape | None) -> _Shape | None:
    """A declared length of 1 holds for a client that asks for one token's logits."""
    return (declared[0], None, *declared[2:]) if declared and declared[1:2] == (1,) else declared


def _contradicts(array: Array, declared: _Shape) -> bool:
    """By its rank or a fixed size. Names of sizes are loose in sound graphs, and no runtime holds them to anything."""
    sizes = zip(declared, array.shape, strict=False)
    differs = len(declared) != array.ndim or any(isinstance(want, int) and want != size for want, size in sizes)
    return differs and not array.dtype.hasobject


def feeds_for(program: Program, stage: Stage, moment: Moment, state: Mapping[str, Array]) -> Arrays:
    """The inputs of one call, under the graph's own names and in its own types."""
    graph, feeds = stage.graph, {}
    given = {name: value for name, feed in stage.feeds.items() if (value := feed.value(moment)) is not None}
    first_shapes = {each.input: each.first_row_shape for each in program.states}
    for name, port in graph.inputs.items():
        if name in first_shapes:
            array = state[name] if name in state else np.zeros((len(main_input(given)), *first_shapes[name]))
        else:
            array = given[name] if name in given else filled_in(name, graph.inputs, given)
        array = np.moveaxis(array, 1, -1) if name in graph.channels_last else array
        array = array.reshape((1,) * len(port.shape or ())) if name == LOGITS_TO_KEEP else array
        if name == "attention_mask" and program.refuses_padding:
            array = np.ones_like(array)  # no real token comes after the padding, so none sees it
        if name == "attention_mask" and program.capacity and (port.shape or ())[-1:] == (program.capacity,):
            array = np.pad(array, ((0, 0), (0, program.capacity - array.shape[1])))
        feeds[port.name] = array if is_container(array) else np.asarray(array, port.dtype, order="C")
    return feeds


def open_program(stepper: Runner, program: Program) -> "BrowserRun | None":
    return stepper.open(program).browser


def run_case(stepper: Runner, case: Case, spool: Path) -> Spooled:
    return replace(Spooled.write(stepper.run(case), spool), misdeclared=tuple(stepper.misdeclared))


def time_runs(stepper: Runner, program: Program, case: Case) -> list[float]:
    """The milliseconds of a few runs, after one that warms up. The case must be fresh, or no encoder would run."""
    list(stepper.open(program).run(case))
    seconds: list[float] = []
    while len(seconds) < (_MOST_TIMED_RUNS if sum(seconds) < _ENOUGH_SECONDS else _FEWEST_TIMED_RUNS):
        start = stepper.clock()
        list(stepper.run(case))
        seconds.append(stepper.clock() - start)
    return [1000 * each for each in seconds]
