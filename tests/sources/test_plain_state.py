"""Modules that remember their calls, and their results' names."""

from contextlib import suppress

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


def test_state_is_found_with_a_sample_of_zeros_and_in_a_private_attribute(tmp_path):
    def forward(self, x):
        before, self._last = self._last, x
        return x - before

    module = module_of(forward)
    module._last = torch.zeros(2, 4)

    onnxproof.export(module, tmp_path, inputs=torch.zeros(2, 4))

    assert [port.name for port in onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()] == ["x", "_last"]


def counting(is_special):
    def forward(self, x):
        self.state += 1
        return x * is_special(self.state) + x

    return forward


def in_a_pair(self, x):
    self.state = (x, self.state[0] if self.state else x * 0)
    return x + self.state[1]


def in_a_list(self, x):
    self.state.append(x)
    return sum(self.state)


def from_none(self, x):
    self.state = x.float() if self.state is None else 0.9 * self.state + 0.1 * x
    return self.state


@pytest.mark.parametrize(
    ("forward", "start"),
    [
        (counting(lambda calls: calls > 3), 0),
        (counting(lambda calls: calls > 500), 0),
        (counting(lambda calls: calls % 30 == 0), 0),
        (in_a_pair, None),
        (in_a_list, []),
        (from_none, None),
    ],
)
def test_state_that_no_graph_can_take_does_not_pass(tmp_path, forward, start):
    with pytest.raises(onnxproof.InconclusiveError, match="remembers each call in state"):
        onnxproof.export(module_of(forward, state=start), tmp_path / "out", inputs=torch.arange(8).reshape(2, 4))


def test_a_count_of_calls_that_nothing_reads_passes(tmp_path):
    module = module_of(counting(lambda calls: 1), state=0)

    assert onnxproof.export(module, tmp_path, inputs=torch.randn(2, 4)).verdict == "pass"


def test_weights_that_forward_writes_to_stay_as_the_caller_had_them(tmp_path):
    module = torch.nn.Embedding(5, 4, max_norm=0.1)
    weights = module.weight.detach().clone()

    with suppress(onnxproof.OnnxproofError):
        onnxproof.export(module, tmp_path, inputs=torch.arange(5))

    assert torch.equal(module.weight, weights)


def test_outputs_are_named_and_dropped_ones_noted(tmp_path):
    module, x = module_of(lambda self, x: (x + 1, None, x * 2, "cat")), torch.randn(2, 4)

    report = onnxproof.export(module, tmp_path / "out", inputs=x, output_names="sum,double")

    assert {each.output for case in report.cases for each in case.measurements} == {"sum", "double"}
    assert any("output_1 (None), output_3 (str)" in note for note in report.notes)
    for names in (["a", "b", "c"], ["x"], ["a", "a"]):
        with pytest.raises(onnxproof.OnnxproofError, match="--output-names"):
            onnxproof.export(module, tmp_path / "other", inputs=x, output_names=names)
