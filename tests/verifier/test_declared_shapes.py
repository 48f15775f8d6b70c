"""An output's declared rank and fixed sizes must be true."""

import pytest
import torch
from support.graphs import interface
from support.onnx_graphs import save_graph

import onnxproof
from onnxproof.core.errors import ShapeError


def verified(tmp_path, declared):
    text = "g (float[n, 4] x) => ({} y) {{ y = Tanh(x) }}"
    original = save_graph(tmp_path / "a.onnx", text.format("float[n, 4]"))
    return onnxproof.verify(original, save_graph(tmp_path / "b.onnx", text.format(declared)), budget=0)


@pytest.mark.parametrize("declared", ["float[2, 4]", "float[n, 4, m]"])
def test_a_false_size_or_rank_fails(tmp_path, declared):
    report = verified(tmp_path, declared)
    assert [(each.kind, each.output, each.graph) for each in report.findings] == [("declared_shape", "y", "b.onnx")]
    with pytest.raises(ShapeError, match="IOBinding"):
        report.raise_for_verdict()


def test_loose_names_pass(tmp_path):
    assert verified(tmp_path, "float[n, n]").verdict == "pass"


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = torch.nn.LSTM(4, 6, batch_first=True), torch.nn.GRU(6, 4, batch_first=True)

    def forward(self, x):
        y = self.gru(self.lstm(x)[0])[0]
        return y.reshape(y.shape[0], y.shape[1], 2, 2)


def test_the_length_behind_recurrent_layers_stays_free(tmp_path):
    axes = {"x": {0: "batch_size", 1: "length"}}
    onnxproof.export(Recurrent().eval(), tmp_path, inputs=torch.randn(3, 5, 4), dynamic_axes=axes, budget=0)
    assert list(interface(tmp_path / "model.onnx")[1].values()) == [["batch_size", "length", 2, 2]]
