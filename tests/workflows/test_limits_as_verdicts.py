"""A child that meets its time limit ends the run as inconclusive, wherever that happens."""

import pytest
from support.onnx_graphs import save_graph

import onnxproof

ENDLESS_GRAPH = """g (float[N, 4] x) => (float[N, 4] y) {
    y = Loop("", yes, x) <body = turn (int64 i, bool go, float[N, 4] v) => (bool on, float[N, 4] w) {
        on = Identity(go)  w = Tanh(v) }>
}"""
ENDLESS_MODULE = """
import torch

class Stuck(torch.nn.Module):
    def forward(self, x):
        while True:
            pass

def build():
    return Stuck(), torch.ones(2, 3)
"""


def test_a_graph_that_never_ends_is_tried_once(tmp_path):
    original = save_graph(tmp_path / "a.onnx", "g (float[N, 4] x) => (float[N, 4] y) { y = Tanh(x) }")
    endless = save_graph(tmp_path / "b.onnx", ENDLESS_GRAPH, {"yes": True})
    report = onnxproof.verify(original, endless, timeout=4)
    assert (report.verdict, report.checks[0].obstacle) == ("inconclusive", "time")
    assert "did not finish within 4 s" in report.reason
    assert "--timeout" in report.reason
    assert [case.status for case in report.cases] == ["no_evidence"]


def test_a_module_that_never_returns_publishes_nothing(tmp_path):
    (tmp_path / "stuck.py").write_text(ENDLESS_MODULE)
    with pytest.raises(onnxproof.InconclusiveError, match="did not finish within 8 s") as raised:
        onnxproof.export(f"{tmp_path / 'stuck.py'}:build", tmp_path / "out", timeout=8)
    assert raised.value.report.checks[0].obstacle == "time"
    assert not (tmp_path / "out").exists()
