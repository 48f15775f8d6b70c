"""Modules of no library, whose interface comes from samples."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxproof
from onnxproof.cases.build import build_case
from onnxproof.cases.probes import Probe
from onnxproof.core.options import LoadOptions, ModuleOptions
from onnxproof.sources.load import adopt_loaded, detect_loaded


@pytest.fixture(autouse=True)
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(torch, forward, **parts):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def signature_of(module, inputs, axes=None):
    options = LoadOptions(module=ModuleOptions(inputs, axes))
    return adopt_loaded(module, detect_loaded(module, None), options).describe().signature


def ports(report):
    graph = onnx.load(f"{report.folder}/model.onnx").graph
    return {
        value.name: [each.dim_param or each.dim_value for each in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def test_one_sample_fixes_the_sizes_and_leaves_the_module_alone(torch, tmp_path):
    nn = torch.nn
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()).double()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    report = onnxproof.export(module, tmp_path / "out", inputs=torch.randn(2, 4))
    assert ports(report) == {"input": [2, 4], "output": [2, 3]}
    assert "samples of different shapes" in report.untested[0].why
    assert "sample_1" in [case.name for case in report.cases]
    assert module.training
    assert all(
        after.dtype == before[name].dtype and after.equal(before[name]) for name, after in module.state_dict().items()
    )


def test_axes_that_vary_together_share_a_name(torch, tmp_path):
    @dataclass
    class Result:
        pooled: object
        tokens: object

    def forward(self, tokens, padding_mask, scale=1.0):
        states = self.encoder(self.embedding(tokens), src_key_padding_mask=padding_mask)
        return Result(states.mean(1) * scale, states)

    def sample(rows, length):
        padded = torch.arange(length) >= length - torch.arange(rows)[:, None]
        return {"tokens": torch.randint(10, (rows, length)), "padding_mask": padded, "scale": 3.0}

    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = module_of(
        torch, forward, embedding=torch.nn.Embedding(10, 8), encoder=torch.nn.TransformerEncoder(layer, 1)
    )
    report = onnxproof.export(module, tmp_path / "out", inputs=[sample(2, 5), sample(3, 7)], budget=0)
    axes = ["batch_size", "sequence_length"]
    assert ports(report) == {"tokens": axes, "padding_mask": axes, "pooled": [axes[0], 8], "tokens_output": [*axes, 8]}
    assert {case.status for case in report.cases} == {"agreed"}
    assert {"sample_1", "sample_2", "padded_right"} <= {case.name for case in report.cases}


def test_stated_axes_nested_arguments_and_a_weight_named_like_an_input(torch, tmp_path):
    def forward(self, x, state):
        return self.linear(x) + state[0] * self.x, {"kept": state[1].exp()}

    module = module_of(torch, forward, linear=torch.nn.Linear(4, 3), x=torch.nn.Parameter(torch.randn(3)))
    sample = (torch.randn(2, 4), (torch.randn(2, 3), torch.randn(5)))
    axes = {"x": {0: "rows"}, "state.0": {0: "rows"}}
    report = onnxproof.export(module, tmp_path / "out", inputs=sample, dynamic_axes=axes, budget=0)
    assert list(ports(report)) == ["x", "state.0", "state.1", "output_0", "output_1.kept"]
    feeds = {"x": torch.randn(9, 4), "state.0": torch.randn(9, 3), "state.1": torch.randn(5)}
    session = onnxruntime.InferenceSession(f"{report.folder}/model.onnx")
    actual = session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})[0]
    desired = module(feeds["x"], (feeds["state.0"], feeds["state.1"]))[0]
    np.testing.assert_allclose(actual, desired.detach(), atol=1e-5)


def test_verify_tries_what_a_graph_declares_dynamic(torch, tmp_path):
    """The graph divides by the sample's rows, so it is right for the sample alone."""
    text = """<ir_version: 8, opset_import: ["" : 18]> g (float[n, 4] data) => (float[n, 4] y)
        { two = Constant<value_float = 2.0>()  y = Div(data, two) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    sample = torch.randn(2, 4)
    assert onnxproof.verify(module_of(torch, lambda self, x: x / 2), tmp_path, inputs=sample, budget=0)
    report = onnxproof.verify(module_of(torch, lambda self, x: x / len(x)), tmp_path, inputs=sample, budget=0)
    assert report.verdict == "fail"
    assert "sample_1" not in report.findings[0].cases


@pytest.mark.parametrize(("kept", "padded"), [(1, 0), (False, True), (0.0, -np.inf), (0.0, -1e4)])
def test_generated_values_stay_like_the_samples(torch, kept, padded):
    module = module_of(torch, lambda self, x, ids, mask: x * ids + mask)
    mask = torch.tensor([[kept] * 6, [kept] * 4 + [padded] * 2])
    signature = signature_of(module, (torch.rand(2, 6) + 5, torch.arange(3, 15).reshape(2, 6), mask))
    case = build_case(signature, Probe("padded", padding="right"), seed=0).inputs
    assert 5 <= case["x"].min() < case["x"].max() <= 6
    assert 3 <= case["ids"].min() < case["ids"].max() <= 14
    assert set(case["mask"].ravel()) == {kept, padded}
    assert (case["mask"][:, 0] == kept).all()


def test_a_sample_of_zeros_is_not_all_that_is_tried(torch):
    spec = signature_of(torch.nn.Linear(4, 3), torch.zeros(1, 4)).inputs[0]
    assert (spec.low, spec.high) == (0, 1)


def test_the_sizes_that_a_module_takes_are_found(torch):
    def forward(self, x):
        return x.reshape(len(x), x.shape[1] // 4, 4)[:, 1] + (x * self.table[: x.shape[1]]).sum()

    module = module_of(torch, forward, table=torch.nn.Parameter(torch.randn(40)))
    axis = signature_of(module, torch.randn(2, 16), {"x": {-1: "length"}}).axes["length"]
    assert (axis.minimum, axis.maximum, axis.multiple) == (8, 40, 4)


ROWS = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "does not say what it takes"),
        ({"inputs": (3,)}, "holds no tensor"),
        ({"inputs": ROWS.T}, r"rejects sample_1 \(x \[4, 2\]\)"),
        ({"inputs": [ROWS, ROWS[0]]}, "for several arguments, use a tuple"),
        ({"inputs": [(ROWS, 1), (ROWS, 2)]}, "scale differs between sample_1 and sample_2"),
        ({"inputs": ROWS, "dynamic_axes": {"y": {0: "rows"}}}, "y, which is not an input"),
        ({"inputs": ROWS, "dynamic_axes": {"x": {2: "rows"}}}, "which has 2 axes"),
        ({"inputs": ROWS, "dynamic_axes": {"x": {0: "n", 1: "n"}}}, "their sizes differ"),
        ({"inputs": ROWS, "dynamic_axes": {"x": {1: "features"}}}, "takes features only at 4"),
        ({"inputs": [ROWS, ROWS[:1]], "dynamic_axes": False}, "samples differ in shape"),
    ],
)
def test_refusals(torch, tmp_path, options, message):
    module = module_of(torch, lambda self, x, scale=1: self.linear(x) * scale, linear=torch.nn.Linear(4, 3))
    with pytest.raises(onnxproof.OnnxproofError, match=message):
        onnxproof.export(module, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
