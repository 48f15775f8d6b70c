"""Modules that the first trace gets wrong, or cannot follow."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import onnxscript
import pytest
import torch
from support.in_process import in_process  # noqa: F401
from support.plain_modules import ROWS, ROWS_AND_LENGTH, module_of

import onnxproof
from onnxproof.exporters.torch import translate
from onnxproof.exporters.torch.torchscript import TorchScriptTrace
from onnxproof.processes.messages import LimitReachedError

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def export(tmp_path):
    torch.manual_seed(0)

    def run(forward, axes=ROWS, shape=(2, 8, 4), parts=None, **options):
        module = module_of(forward, linear=torch.nn.Linear(4, 4), **(parts or {}))
        options = {"budget": 0, "diagnose": False} | options
        return module, onnxproof.export(
            module, tmp_path / "out", inputs=torch.randn(shape), dynamic_axes=axes, **options
        )

    return run


def assert_agrees(module, report, x):
    actual = onnxruntime.InferenceSession(f"{report.folder}/model.onnx").run(None, {"x": x.numpy()})[0]
    np.testing.assert_allclose(actual, module(x).detach(), rtol=1e-4, atol=1e-4)


def rarely_scaled(self, x):
    if x.isnan().any():
        raise ValueError("not a number")
    y = self.linear(x)
    if y.abs().max() > 50:
        y = y / 10
    return y


@pytest.mark.parametrize("tracer", ["auto", "torchscript"])
def test_a_side_of_a_branch_that_no_case_takes_is_in_the_graph(export, tracer):
    module, report = export(rarely_scaled, tracer=tracer)

    assert_agrees(module, report, torch.randn(3, 8, 4) * 1000)
    assert report.export.remedies == (("trace_both_branches",) if tracer == "auto" else ())
    assert any("lacks the check at" in note and "x.isnan()" in note for note in report.notes)
    assert any("y.abs().max() > 50" in each.what for each in report.untested)


@pytest.mark.parametrize("tracer", ["auto", "torchscript"])
def test_a_search_for_a_value_is_a_branch_too(export, tracer):
    module, report = export(lambda self, x: x * 2 if 77 in x else x + 1, tracer=tracer)

    assert_agrees(module, report, torch.full((3, 8, 4), 77.0))


def test_a_branch_on_a_size_gets_a_trace_for_each_side(export):
    def forward(self, x):
        return self.linear(x) * (2 if x.shape[1] < 30 else 3)

    module, report = export(forward, ROWS_AND_LENGTH, budget=1)

    assert set(report.export.remedies) == {"trace_at_other_sizes"}
    for length in (29, 30, 500):
        assert_agrees(module, report, torch.randn(1, length, 4))


def test_len_and_int_keep_sizes_free_and_leave_no_trace(export):
    def forward(self, x):
        return self.linear(x).reshape(len(x), -1) / int(x.shape[1])

    module, report = export(forward, ROWS_AND_LENGTH)

    assert report.export.remedies == ("keep_numbers_traced",)
    assert_agrees(module, report, torch.randn(5, 77, 4))
    assert not {"len", "int"} & set(globals())


def test_a_loop_over_a_length_is_compiled(export):
    def forward(self, x):
        h = x.new_zeros(x.shape[0], 4)
        for step in range(x.shape[1]):
            h = self.cell(x[:, step], h)
        return h

    module, report = export(forward, ROWS_AND_LENGTH, (2, 3, 4), {"cell": torch.nn.GRUCell(4, 4)})

    assert (report.export.tracer, report.export.remedies) == ("torchscript", ("compile_module",))
    assert_agrees(module, report, torch.randn(3, 50, 4))


def test_an_axis_is_never_fixed_silently(export, tmp_path):
    def forward(self, x):
        return torch.stack([row * number for number, row in enumerate(x)])

    with pytest.raises(onnxproof.OnnxproofError) as caught:
        export(forward, tracer="export")

    report = caught.value.report
    assert "loops in Python over batch_size at test_tracing_remedies.py" in report.reason
    assert "It passes with batch_size at 2" in report.reason
    assert not onnxproof.verify(
        module_of(forward), report.folder, inputs=torch.randn(2, 8, 4), dynamic_axes=ROWS, budget=0, diagnose=False
    )
    assert not (tmp_path / "out").exists()


def test_the_opset_rises_unless_it_was_named(export):
    def forward(self, x):
        return self.conv(x, self.shifts(x))

    parts = {"conv": pytest.importorskip("torchvision.ops").DeformConv2d(2, 2, 1), "shifts": torch.nn.Conv2d(2, 2, 1)}
    with pytest.raises(onnxproof.OnnxproofError, match="DeformConv needs opset 19"):
        export(forward, shape=(2, 2, 4, 4), parts=parts, opset=18)
    assert export(forward, shape=(2, 2, 4, 4), parts=parts)[1].export.opset == 19


def test_a_wrong_translation_is_named_and_replaced(export, monkeypatch):
    def wrong(x: onnxscript.FLOAT):
        return onnxscript.opset18.Relu(x)

    table = translate.translations
    monkeypatch.setattr(translate, "translations", lambda *given: table(*given) | {torch.ops.aten.mish.default: wrong})

    _, report = export(lambda self, x: torch.nn.functional.mish(x + 1) * 2)

    assert report.export.remedies == ("decompose_operator",)
    assert any(note.startswith("aten.mish.default") for note in report.notes)


def through_numpy(self, x):
    return torch.from_numpy(np.sort(x.numpy()))


class Eigenvalues:
    def forward(self, x):
        return torch.linalg.eigvalsh(x.mT @ x)


def until_small(self, x):
    while x.abs().max() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("forward", "tracer", "message"),
    [
        (through_numpy, "auto", r"np\.sort.*code outside PyTorch"),
        (
            Eigenvalues.forward,
            "auto",
            r"eigvalsh.*cannot translate aten\._linalg_eigh.*were tried: trace with TorchScript",
        ),
        (until_small, "export", r"while x.*it loops in Python"),
    ],
)
def test_an_error_names_the_line_and_the_cause(export, tmp_path, forward, tracer, message):
    with pytest.raises(onnxproof.OnnxproofError, match=rf"at test_tracing_remedies.py, line \d+ .*{message}"):
        export(forward, tracer=tracer)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_longformer_passes_at_every_length(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LongformerConfig(
        vocab_size=64, attention_window=4, max_position_embeddings=130, initializer_range=0.3, **sizes
    )

    report = onnxproof.export(transformers.LongformerForSequenceClassification(config), tmp_path / "out", cache=False)

    assert "sequence_length" in report.export.dynamic_axes


def shifted_if_blank(self, x):
    return self.linear(x) + 1 if torch.equal(x, torch.zeros_like(x)) else self.linear(x)


def test_torchscript_keeps_both_sides_of_a_test_for_equality(export):
    module, report = export(shifted_if_blank, tracer="torchscript")

    assert_agrees(module, report, torch.zeros(3, 8, 4))


def initialised_by_its_first_call(self, x):
    if self.calls.item() == 0:
        self.linear.bias.data.fill_(7.0)
    return self.linear(x)


def test_a_side_that_writes_to_a_weight_leaves_the_callers_module_as_it_was(tmp_path):
    module = module_of(initialised_by_its_first_call, linear=torch.nn.Linear(4, 4))
    module.register_buffer("calls", torch.tensor(1))
    before = module.linear.bias.detach().clone()

    with suppress(onnxproof.OnnxproofError):
        onnxproof.export(module, tmp_path, inputs=torch.randn(2, 8, 4), tracer="torchscript", budget=0, diagnose=False)

    assert torch.equal(module.linear.bias, before)


def test_a_remedy_that_meets_a_limit_leaves_the_failure_that_was_found(export, monkeypatch):
    def forward(self, x):
        return sum(x[:, step] for step in range(x.shape[1]))

    def stopped(*arguments):
        raise LimitReachedError("It took too long.", "time")

    monkeypatch.setattr(TorchScriptTrace, "model", stopped)
    with pytest.raises(onnxproof.GraphError, match=r"cut short.*too long") as raised:
        export(forward, ROWS_AND_LENGTH)

    assert raised.value.report.verdict == "fail"
    assert Path(raised.value.report.folder, "model.onnx").is_file()
