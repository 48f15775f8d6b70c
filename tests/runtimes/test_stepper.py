"""The stepper, on a program whose graph is a Python function."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from onnxproof.core.case import Case
from onnxproof.graphs.program import BoundGraph, CaseInput, FullMask, Port, Program, Stage, State
from onnxproof.graphs.stepper import Stepper

INPUTS = ("tokens", "mask", "seen", "total", "first")
OUTPUTS = ("scores", "seen_out", "total_out", "first_out")
STATES = (
    State("seen", "seen_out", "append", (0,)),
    State("total", "total_out", "replace", (1,)),
    State("first", "first_out", "keep", (0,)),
)


def stepped(singly):
    """The outputs of each step, and the feeds of each call."""
    calls = []

    def run(outputs, feeds):
        calls.append({name: array.tolist() for name, array in feeds.items()})
        tokens = feeds["tokens"]
        return [10 * tokens, np.hstack([feeds["seen"], tokens]), feeds["total"] + tokens.sum(), tokens]

    ports = ({name: Port(name, "int64", None) for name in names} for names in (INPUTS, OUTPUTS))
    graph = BoundGraph(Path("graph.onnx"), *ports)
    feeds = {
        "tokens": CaseInput("ids", "new"),
        "mask": CaseInput("mask", "so_far", FullMask(CaseInput("ids", "so_far"))),
    }
    stages = (Stage(graph, "prompt", feeds, {"scores": "y"}), Stage(graph, "step", feeds, {"scores": "y"}, singly))
    stepper = Stepper(lambda path: SimpleNamespace(run=run)).open(Program("graph", stages, STATES, "ids", ("y",)))
    steps = stepper.run(Case("case", {"ids": np.array([[1, 2, 3, 4, 5]])}, steps=(2, 1, 2)))
    return [{name: array.tolist() for name, array in step.items()} for step in steps], calls


def test_each_kind_of_state_is_carried_in_its_own_way():
    _, calls = stepped(singly=False)
    assert calls[0] == {"tokens": [[1, 2]], "mask": [[1, 1]], "seen": [[]], "total": [[0]], "first": [[]]}
    assert calls[2] == {"tokens": [[4, 5]], "mask": [[1] * 5], "seen": [[1, 2, 3]], "total": [[6]], "first": [[1, 2]]}


@pytest.mark.parametrize(("singly", "count"), [(False, 3), (True, 4)])
def test_a_step_has_the_same_outputs_however_it_is_cut(singly, count):
    steps, calls = stepped(singly)
    assert steps == [{"y": [[10, 20]]}, {"y": [[30]]}, {"y": [[40, 50]]}]
    assert len(calls) == count
