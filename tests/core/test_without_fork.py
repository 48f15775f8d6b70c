"""The way of macOS and Windows: each job loads the model again."""

import os
from operator import methodcaller

import pytest
from support.onnx_graphs import matrices, save_graph

import onnxproof
from onnxproof.processes import hosts


@pytest.fixture(autouse=True)
def no_fork(monkeypatch):
    monkeypatch.setattr(hosts, "_CAN_FORK", False)
    monkeypatch.delattr(hosts.Child, "_fork")


def test_a_clone_is_made_anew_and_outlives_the_first():
    with hosts.Child(os.getpid) as first, first.clone() as second:
        loaded_in = first.call(methodcaller("__int__"))
        first.close()
        assert second.call(methodcaller("__int__")) != loaded_in


def test_a_wrong_graph_fails_against_an_onnx_original(tmp_path):
    text = "layer (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }"
    weights = matrices(w=(32, 32))
    right, wrong = (save_graph(tmp_path / f"{by}.onnx", text, {"w": weights["w"] * by}) for by in (1, 1.01))
    report = onnxproof.verify(right, wrong, budget=0, diagnose=False)
    assert (report.verdict, report.findings[0].kind) == ("fail", "tolerance")


def test_a_checkpoint_exports(qa_checkpoint, tmp_path):
    assert onnxproof.export(qa_checkpoint, tmp_path / "out", budget=0).verdict == "pass"
