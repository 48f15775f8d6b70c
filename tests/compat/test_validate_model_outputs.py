import copy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnxproof
from onnxproof import (
    AtolError,
    DummyInputGenerator,
    GraphError,
    InconclusiveError,
    MinimumVersionError,
    NumberOfInputsMatchError,
    NumberOfOutputsMatchError,
    OnnxConfig,
    OnnxproofError,
    OutputMatchError,
    ShapeError,
    validate_model_outputs,
)
from onnxproof.compat.validation import _general_atol

TASK = "image-classification"
X = "pixel_values"
DOUBLE = f"logits = Add({X}, {X})"


class Function(torch.nn.Module):
    def __init__(self, function=lambda x: x + x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def off_by(error, name="logits"):
    return f"e = Constant<value_float={error:.8f}>() twice = Add({X}, {X}) {name} = Add(twice, e)"


def config_with(task=TASK, **attributes):
    return type("Config", (OnnxConfig,), attributes)(None, task)


@pytest.fixture
def graph(tmp_path):
    def write(body=DOUBLE, outputs=("logits",), inputs=(X,), shape="b,3,h,w"):
        taken = ", ".join(f"float[{shape}] {name}" for name in inputs)
        given = ", ".join(f"float[] {name}" for name in outputs)
        text = f'<ir_version: 8, opset_import: ["": 18]> g ({taken}) => ({given}) {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


@pytest.mark.parametrize(
    ("body", "printed"),
    [
        (DOUBLE, "Validation passed!"),
        (off_by(3e-5), "Numerical mismatch: logits differs by 3"),
        (f"logits = Concat<axis=1>({X}, {X})", "Shape mismatch: logits has the shape [2, 6, 64, 64]"),
    ],
)
def test_specified_usage(graph, body, printed, monkeypatch):
    monkeypatch.chdir(graph(body).parent)
    export_config = OnnxConfig(None, TASK)
    try:
        validate_model_outputs(
            config=export_config,
            reference_model=Function(),
            onnx_model_path="model.onnx",
            onnx_named_outputs=["logits"],
            atol=export_config.ATOL_FOR_VALIDATION,
        )
        result = "Validation passed!"
    except AtolError as e:
        result = f"Numerical mismatch: {e}"
    except ShapeError as e:
        result = f"Shape mismatch: {e}"
    assert result.startswith(printed)


class ViTOnnxConfig(OnnxConfig):
    ATOL_FOR_VALIDATION = 1e-4


class MyModelOnnxConfig(OnnxConfig):
    ATOL_FOR_VALIDATION = 1e-4
    ATOL_FOR_VALIDATION_FOR_EACH_OUTPUT = {"attentions": 1e-3}  # noqa: RUF012


def test_specified_subclass_relaxes_the_tolerance(graph):
    validate_model_outputs(ViTOnnxConfig(None, TASK), Function(), onnx_model=graph(off_by(5e-5)))
    with pytest.raises(AtolError, match=r"allows 0\.0001") as caught:
        validate_model_outputs(ViTOnnxConfig(None, TASK), Function(), onnx_model=graph(off_by(5e-4)))
    assert caught.value.report.findings[0].output == "logits"


def test_a_tolerance_for_one_output_leaves_the_others(graph):
    model = Function(lambda x: {"logits": x + x, "attentions": x + x})
    config, names = MyModelOnnxConfig(None, TASK), ["logits", "attentions"]
    validate_model_outputs(config, model, graph(f"{DOUBLE} {off_by(5e-4, 'attentions')}", names), names, atol=1e-6)
    with pytest.raises(AtolError, match="logits"):
        validate_model_outputs(config, model, graph(f"{off_by(5e-4)} attentions = Identity(logits)", names), names)


@pytest.mark.parametrize(
    ("of_config", "atol", "allowed"),
    [
        (1.0, 0, 0),
        (1.0, {TASK: 2e-3}, 2e-3),
        ({TASK: 3e-3, "fill-mask": 1.0}, None, 3e-3),
        (4e-3, {"fill-mask": 1.0}, 4e-3),
        ({"fill-mask": 1.0}, None, 1e-5),
    ],
)
def test_which_tolerance_counts(of_config, atol, allowed):
    assert _general_atol(config_with(ATOL_FOR_VALIDATION=of_config), atol) == allowed


def test_there_is_no_relative_term(graph):
    path = graph(f"e = Constant<value_float=1000.002>() logits = Add({X}, e)")
    with pytest.raises(AtolError):
        validate_model_outputs(config_with(), Function(lambda x: x + 1000), path, atol=1e-3)


TWO = {"body": f"{DOUBLE} more = Identity({X})", "outputs": ("logits", "more")}
NAN = f"logits = Sqrt({X})"
CRASH = f"s = Constant<value_ints=[7]>() logits = Reshape({X}, s)"


@pytest.mark.parametrize(
    ("error", "config", "function", "built"),
    [
        (NumberOfInputsMatchError, {}, lambda x: x + x, {"inputs": (X, "attention_mask")}),
        (NumberOfInputsMatchError, {"inputs": {X: {}, "pixel_mask": {}}}, lambda x: x + x, {}),
        (NumberOfOutputsMatchError, {}, lambda x: x + x, TWO),
        (NumberOfOutputsMatchError, {"task": "object-detection"}, lambda x: (x + x, x), {}),
        (NumberOfOutputsMatchError, {}, lambda x: (x + x, x), {}),
        (OutputMatchError, {}, lambda x: x, {"body": f"scores = Identity({X})", "outputs": ("scores",)}),
        (OutputMatchError, {}, lambda x: {"scores": x + x}, {}),
        (OutputMatchError, {}, lambda x: x.abs().sqrt(), {"body": NAN}),
        (InconclusiveError, {}, lambda x: x.sqrt(), {"body": NAN}),
        (InconclusiveError, {}, lambda x: x + torch.rand_like(x), {}),
        (GraphError, {}, lambda x: x, {"body": CRASH}),
        (ShapeError, {}, lambda x: x + x, {"shape": "1,3,64,64"}),
        (MinimumVersionError, {"MIN_TORCH_VERSION": "99.0"}, lambda x: x + x, {}),
        (MinimumVersionError, {"MIN_TRANSFORMERS_VERSION": "99.0"}, lambda x: x + x, {}),
        (OnnxproofError, {}, lambda x: x.view(7), {}),
        (OnnxproofError, {"ATOL_FOR_VALIDATION": {"logits": 1e-9}}, lambda x: x + x, {}),
    ],
)
def test_each_fault_raises_its_error_whatever_the_tolerance(graph, error, config, function, built):
    with pytest.raises(error) as caught:
        validate_model_outputs(config_with(**config), Function(function), graph(**built), atol=float("inf"))
    assert type(caught.value) is error


def test_a_bare_module_with_its_own_generator_is_left_unchanged(graph):
    class Generator(DummyInputGenerator):
        SUPPORTED_INPUT_NAMES = ("signal",)

        def generate(self, input_name, framework="pt", int_dtype="int64", float_dtype="fp32"):
            return torch.randn(self.batch_size, 3)

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3, eps=1e-12), torch.nn.Dropout()).double().train()
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    config = config_with(None, inputs={"signal": {}}, DUMMY_INPUT_GENERATOR_CLASSES=(Generator,))
    path = graph("y = Identity(signal)", ["y"], ["signal"], "5,3")
    validate_model_outputs(config, model, path, ["y"], input_shapes={"batch_size": 5})
    assert model.training and model[0].weight.dtype == torch.float64 and model[0].weight.requires_grad
    assert all(np.array_equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(stream, torch.get_rng_state())


def test_a_transformers_export_with_configs_that_set_little(qa_model, qa_report):
    path = Path(qa_report.folder) / "model.onnx"
    names = ("input_ids", "attention_mask", "token_type_ids")
    only_inputs = type("Config", (OnnxConfig,), {"inputs": {name: {0: "batch_size"} for name in names}})
    validate_model_outputs(only_inputs(qa_model.config, "question-answering"), qa_model, path, atol=1e-4)
    changed = copy.deepcopy(qa_model)
    changed.qa_outputs.bias.data[1] += 0.01
    with pytest.raises(AtolError, match=r"end_logits differs by 0\.01"):
        validate_model_outputs(MyModelOnnxConfig(changed.config), changed, path)


def test_minimum_versions_are_checked_before_the_model_is_looked_at(tmp_path):
    config = config_with(MIN_TORCH_VERSION="99.0")
    with pytest.raises(MinimumVersionError, match=r"needs torch 99\.0 or newer"):
        onnxproof.export(tmp_path / "absent", tmp_path / "out", config=config)
    assert not list(tmp_path.iterdir())
