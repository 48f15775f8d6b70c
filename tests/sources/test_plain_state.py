"""Modules that remember their calls, and their results' names."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.in_process import in_process  # noqa: F401
from support.plain_modules import ROWS, module_of

import onnxproof

pytestmark = pytest.mark.usefixtures("in_process")


def streaming(self, x):
    joined = torch.cat([self.state, x])
    self.state = joined[-3:]
    return joined.cumsum(0)[3:]


def averaging(self, x):
    self.state.mul_(0.9).add_(x.mean(0))
    return x - self.state


def growing(self, x):
    self.state = torch.cat([self.state, x])
    return self.state.mean(0)


@pytest.mark.parametrize(
    ("forward", "start"), [(streaming, torch.zeros(3, 4)), (averaging, torch.ones(4)), (growing, torch.zeros(0, 4))]
)
def test_a_changed_buffer_is_handed_in_and_out(tmp_path, forward, start):
    module = module_of(forward, state=start.clone())

    report = onnxproof.export(module, tmp_path, inputs=torch.randn(2, 4), dynamic_axes=ROWS, budget=0)

    assert {"call_2", "call_8"} <= {case.name for case in report.cases if case.status == "agreed"}
    assert (tmp_path / "initial_state.npz").exists() == bool(start.any())
    state = np.load(tmp_path / "initial_state.npz")["state"] if start.any() else start.numpy()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (5, 1, 3):
        x = torch.randn(rows, 4)
        actual, state = session.run(["output", "state_output"], {"x": x.numpy(), "state": state})
        np.testing.assert_allclose(actual, module(x), atol=1e-5)


def test_a_file_of_arguments_starts_from_the_initial_state(tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(2, 4)))

    report = onnxproof.export(module_of(averaging, state=torch.ones(4)), tmp_path / "out", inputs=tmp_path / "rows.npy")

    assert {"rows.npy", "call_8"} <= {case.name for case in report.cases if case.status == "agreed"}


def test_state_that_is_no_tensor_does_not_pass(tmp_path):
    def forward(self, x):
        self.calls += 1
        return x * (self.calls > 3) + x

    with pytest.raises(onnxproof.InconclusiveError, match="remembers each call in calls"):
        onnxproof.export(module_of(forward, calls=0), tmp_path / "out", inputs=torch.randn(2, 4))


def test_outputs_are_named_and_dropped_ones_noted(tmp_path):
    module, x = module_of(lambda self, x: (x + 1, None, x * 2, "cat")), torch.randn(2, 4)

    report = onnxproof.export(module, tmp_path / "out", inputs=x, output_names="sum,double")

    assert {each.output for case in report.cases for each in case.measurements} == {"sum", "double"}
    assert any("output_1 (None), output_3 (str)" in note for note in report.notes)
    for names in (["a", "b", "c"], ["x"], ["a", "a"]):
        with pytest.raises(onnxproof.OnnxproofError, match="--output-names"):
            onnxproof.export(module, tmp_path / "other", inputs=x, output_names=names)
