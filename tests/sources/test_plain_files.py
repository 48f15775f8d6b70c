"""`file.py:function` and `.pt2`."""

import zipfile

import numpy as np
import pytest
from support.command_line import run_onnxproof

import onnxproof

SCRIPT = """
import torch
from sizes import FEATURES

def bare():
    return torch.nn.Linear(FEATURES, 3)

def whole():
    return bare(), torch.randn(2, FEATURES), {"input": {0: "batch_size"}}

def broken():
    return {}["weights"]
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sizes.py").write_text("FEATURES = 4\n")
    (tmp_path / "net.py").write_text(SCRIPT)
    return tmp_path / "net.py"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 3)

        def forward(self, x, *, shift):
            return {"scores": self.linear(x).float() + shift}

    rows, length = torch.export.Dim("rows"), torch.export.Dim("length", min=3, max=50)
    shapes = {"x": {0: rows, 1: length}, "shift": {0: rows}}
    exported = torch.export.export(
        Net(), (torch.randn(2, 5, 4),), {"shift": torch.randn(2, 1, 3)}, dynamic_shapes=shapes
    )
    path = tmp_path_factory.mktemp("program") / "net.pt2"
    torch.export.save(exported, path)
    return path


def test_a_function_is_exported_and_then_verified_on_arrays(script, tmp_path):
    result = run_onnxproof("export", f"{script}:whole", tmp_path / "out", "--budget", 0)
    assert result.returncode == 0, result.stderr
    assert onnxproof.Report.load(tmp_path / "out" / "onnxproof.json").export.dynamic_axes == ("batch_size",)
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(5, 4)))
    report = onnxproof.verify(f"{script}:bare", tmp_path / "out", inputs=tmp_path / "rows.npy", budget=0)
    assert report, report.reason
    assert {"rows.npy", "batch_size=1"} <= {case.name for case in report.cases}


def test_an_error_in_the_function_names_its_line(script, tmp_path):
    with pytest.raises(onnxproof.OnnxproofError, match="raised KeyError at line 12"):
        onnxproof.export(f"{script}:broken", tmp_path / "out")


def test_a_program_brings_its_axes_and_ranges(program, tmp_path):
    report = onnxproof.export(program, tmp_path / "out")
    assert report.export.dynamic_axes == ("batch_size", "sequence_length")
    lengths = [case.shapes["x"][1] for case in report.cases]
    assert (min(lengths), max(lengths)) == (3, 50)
    assert {case.status for case in report.cases} == {"agreed"}
    assert {each.output for case in report.cases for each in case.measurements} == {"scores"}
    assert any("can run code" in note for note in report.notes)


def test_a_program_that_pickles_more_than_tensors_needs_trust(program, tmp_path):
    import io
    from fractions import Fraction

    import torch

    pickled = io.BytesIO()
    torch.save(((Fraction(1, 2),), {}), pickled)
    with zipfile.ZipFile(program) as old, zipfile.ZipFile(tmp_path / "other.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, pickled.getvalue() if "sample_inputs" in name else old.read(name))
    with pytest.raises(onnxproof.OnnxproofError, match="--trust-remote-code"):
        onnxproof.export(tmp_path / "other.pt2", tmp_path / "out")


def test_detection_runs_nothing(script, program):
    for model in (f"{script}:broken", program):
        checkpoint = onnxproof.detect(model)
        assert (checkpoint.framework, checkpoint.library, checkpoint.task) == ("pt", "torch", None)


@pytest.mark.parametrize(
    ("name", "message"),
    [("net.py", "net.py:FUNCTION"), ("nett.py:whole", "Did you mean"), ("text.pt2", "not an archive")],
)
def test_unusable_names(script, name, message):
    script.with_name("text.pt2").write_text("no program")
    with pytest.raises(onnxproof.OnnxproofError, match=message):
        onnxproof.detect(script.with_name(name))
