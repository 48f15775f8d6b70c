"""Files of torch.jit.save and torch.save."""

import sys

import numpy as np
import pytest
import torch
from support.command_line import run_onnxproof
from support.in_process import in_process  # noqa: F401

import onnxproof

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def unchanged_process(monkeypatch):
    """Loading is meant for a child, whose import path and threads it sets."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.linear(x) if x.sum() > 0 else -self.linear(x)


class Saving(torch.nn.Module):
    def forward(self, x):
        torch.save(x, "copy.pt")
        return x


def test_torchscript_is_exported_and_serves_as_an_original(tmp_path):
    torch.jit.script(Gated()).save(tmp_path / "net.pt")
    for rows in (2, 5):
        np.save(tmp_path / f"{rows}.npy", np.random.default_rng(rows).normal(size=(rows, 4)))

    report = onnxproof.export(tmp_path / "net.pt", tmp_path / "out", inputs=[tmp_path / "2.npy", tmp_path / "5.npy"])

    assert (report.export.tracer, report.export.dynamic_axes) == ("torchscript", ("batch_size",))
    torch.jit.script(Gated()).save(tmp_path / "other.pt")
    assert onnxproof.verify(tmp_path / "net.pt", tmp_path / "out", input_shapes={"x": [3, 4]})
    assert onnxproof.verify(tmp_path / "other.pt", tmp_path / "out", input_shapes={"x": [3, 4]}).verdict == "fail"


def test_code_needs_trust(tmp_path):
    torch.save(torch.nn.Linear(4, 3), tmp_path / "whole.pth")
    torch.jit.script(Saving()).save(tmp_path / "saving.pt")
    shapes = {"input": [2, 4]}

    for name in ("whole.pth", "saving.pt"):
        with pytest.raises(onnxproof.OnnxproofError, match="--trust-remote-code"):
            onnxproof.export(tmp_path / name, tmp_path / "out", input_shapes=shapes)
    assert onnxproof.export(tmp_path / "whole.pth", tmp_path / "out", input_shapes=shapes, trust_remote_code=True)


@pytest.mark.parametrize(
    ("name", "wrap", "is_zip", "phrase"),
    [
        ("net.pth", lambda weights: weights, True, "load_state_dict(saved)"),
        (
            "gan.pt",
            lambda weights: {"generator": weights, "optimizer": torch.optim.Adam(Gated().parameters()).state_dict()},
            True,
            "saved['generator']",
        ),
        ("old.pt", lambda weights: {"epoch": 3, "model_state_dict": weights}, False, "saved['model_state_dict']"),
        (
            "last.ckpt",
            lambda weights: {"state_dict": weights, "pytorch-lightning_version": "2"},
            True,
            "load_from_check",
        ),
    ],
)
def test_weights_alone_get_the_function_to_write(tmp_path, name, wrap, is_zip, phrase):
    torch.save(wrap(Gated().state_dict()), tmp_path / name, _use_new_zipfile_serialization=is_zip)

    with pytest.raises(onnxproof.OnnxproofError, match=r"net\.py:build") as caught:
        onnxproof.export(tmp_path / name, tmp_path / "out")

    code = "\n".join(line[4:] for line in str(caught.value).splitlines()[1:])
    assert phrase in code
    if name != "last.ckpt":
        exec(code.replace("from my_model import Net", ""), names := {"Net": Gated})
        assert isinstance(names["build"]()[0], Gated)


@pytest.mark.slow
def test_the_command_line_takes_torchscript_and_shows_code_on_lines_of_its_own(tmp_path):
    torch.jit.script(Gated()).save(tmp_path / "net.pt")
    torch.save(Gated().state_dict(), tmp_path / "net.pth")

    assert run_onnxproof("export", tmp_path / "net.pt", tmp_path / "out", "--input-shapes", "x:[2,4]").returncode == 0
    assert "\n    def build():\n" in run_onnxproof("export", tmp_path / "net.pth", tmp_path / "other").stderr


def test_a_submodule_called_net_is_not_taken_for_the_key_of_a_checkpoint(tmp_path):
    torch.save(torch.nn.ModuleDict({"net": Gated()}).state_dict(), tmp_path / "net.pt")
    with pytest.raises(onnxproof.OnnxproofError, match="is a bare state dict"):
        onnxproof.export(tmp_path / "net.pt", tmp_path / "out")
