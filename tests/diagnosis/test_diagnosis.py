import onnx
import onnxscript
import pytest
import torch
from support.graph_edits import change_weight, edited, rewrite_input, rewrite_output
from support.tiny_models import tiny_model

import onnxproof
from onnxproof.diagnosis.place import owners, scope_of
from onnxproof.exporters.torch.operators import translations
from onnxproof.sources.pytorch import private_api

DENSE = "bert.encoder.layer.0.intermediate.dense"


def nudge(weight):
    weight[3, 5] += 0.05


def test_a_changed_weight_is_named_by_the_audit_and_once_by_the_cases(qa_model, qa_export):
    with edited(qa_export / "model.onnx") as model:
        change_weight(model, (16, 32), nudge)

    report = onnxproof.verify(qa_model, qa_export)

    finding, audited = report.findings
    assert (audited.kind, audited.module) == ("weights", finding.module)
    assert (finding.module, finding.stage) == (DENSE, None)
    assert f"{DENSE}/MatMul" in finding.nodes
    assert f"{DENSE}.weight differs from the checkpoint's in 1 of 512 values" in finding.cause
    assert "start_logits" in finding.message and "end_logits" in finding.message
    assert [point.module for point in report.depth if point.own_error > point.limit] == [DENSE]
    assert next(case for case in report.cases if case.name == finding.smallest_case).shapes["input_ids"] == (1, 1)


def test_no_diagnosis_is_made_when_none_is_wanted(qa_model, qa_export):
    with edited(qa_export / "model.onnx") as model:
        change_weight(model, (16, 32), nudge)

    report = onnxproof.verify(qa_model, qa_export, diagnose=False)
    assert (report.verdict, report.findings[0].module, report.depth) == ("fail", None, ())


@pytest.mark.parametrize(
    ("name", "fault", "condition"),
    [
        (
            "token_type_ids",
            """n = Shape<start=1>(token_type_ids)
            limit = Constant<value_ints=[77]>()
            long = Greater(n, limit)
            one = Constant<value_int=1>()
            wrong = Where(long, one, token_type_ids)""",
            "agrees up to sequence_length 77, differs from 78",
        ),
        (
            "attention_mask",
            "one = Constant<value_int=1>()\nwrong = Max(attention_mask, one)",
            "only with right padding",
        ),
        (
            "input_ids",
            """id = Constant<value_int=40>()
            hit = Equal(input_ids, id)
            other = Constant<value_int=41>()
            wrong = Where(hit, other, input_ids)""",
            "only with the token id 40",
        ),
    ],
    ids=["threshold", "padding", "token"],
)
def test_the_smallest_input_is_put_into_words(name, fault, condition, qa_model, qa_export):
    with edited(qa_export / "model.onnx") as model:
        rewrite_input(model, name, fault)

    assert onnxproof.verify(qa_model, qa_export).findings[0].condition == condition


def test_the_first_node_that_overflows_is_named(qa_model, qa_export):
    with edited(qa_export / "model.onnx") as model:
        fault = """big = Constant<value_float=1e30>()
        large = Mul(right, big)
        huge = Mul(large, big)
        wrong = Sub(huge, huge)"""
        rewrite_output(model, "end_logits", fault)

    finding = onnxproof.verify(qa_model, qa_export).findings[0]
    assert (finding.kind, finding.nodes) == ("not_finite", ("Mul -> huge",))


def test_a_fault_that_only_the_optimiser_makes_is_told_apart(qa_model, qa_export):
    """Each factor is harmless, but ONNX Runtime folds the two around the product into one, which overflows."""
    fault = """axis = Constant<value_ints=[2]>()
    column = Unsqueeze(right, axis)
    down = Constant<value=float[2] {1e-25, 1e-25}>()
    small = Mul(column, down)
    up = Constant<value_float=1e25>()
    scaled = Mul(small, up)
    pick = Constant<value=float[2,2] {1, 0, 0, 1}>()
    product = MatMul(scaled, pick)
    large = Mul(product, up)
    back = Mul(large, down)
    wrong = ReduceMean<keepdims=0>(back, axis)"""
    with edited(qa_export / "model.onnx") as model:
        rewrite_output(model, "end_logits", fault)

    assert onnxproof.verify(qa_model, qa_export).findings[0].stage == "optimization"


def test_a_graph_without_module_names_is_not_guessed_at(qa_model, qa_export):
    with edited(qa_export / "model.onnx") as model:
        change_weight(model, (16, 32), nudge)
        for node in model.graph.node:
            node.name = ""

    finding = onnxproof.verify(qa_model, qa_export).findings[0]
    assert finding.module is None
    assert "could be aligned" in finding.cause


def test_onnx_against_onnx_is_compared_node_by_node(qa_report, qa_export):
    with edited(qa_export / "model.onnx") as model:
        change_weight(model, (16, 32), nudge)

    finding = onnxproof.verify(f"{qa_report.folder}/model.onnx", qa_export / "model.onnx").findings[0]
    assert (finding.module, finding.nodes) == (DENSE, (f"{DENSE}/MatMul",))
    assert "differs from the checkpoint's" in finding.cause


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values).logits


@pytest.mark.parametrize("dynamo", [True, False], ids=["torch.export", "TorchScript"])
def test_pytorchs_own_graphs_are_aligned_though_batch_norms_are_folded(dynamo, tmp_path):
    faulty, culprit = tiny_model("image-classification"), "resnet.encoder.stages.1.layers.0.layer.1.activation"
    faulty.set_submodule(culprit, torch.nn.LeakyReLU(0.1))
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    torch.onnx.export(Wrapper(faulty).eval(), (torch.randn(2, 3, 32, 32),), tmp_path / "m.onnx", dynamo=dynamo, **names)

    assert onnxproof.verify(tiny_model("image-classification"), tmp_path / "m.onnx").findings[0].module == culprit


class LouderWhenExported(torch.nn.Module):
    def forward(self, x):
        return x * (2 if torch.compiler.is_exporting() else 1.5)


def test_a_model_that_acts_otherwise_while_captured_is_a_fault_of_the_capture(tmp_path):
    model = tiny_model("text-classification")
    model.bert.pooler.activation = LouderWhenExported()

    with pytest.raises(onnxproof.AtolError) as caught:
        onnxproof.export(model, tmp_path / "out", tracer="export")

    finding = caught.value.report.findings[0]
    assert (finding.stage, finding.module) == ("capture", "bert.pooler.activation")


def test_a_wrong_operator_is_a_fault_of_the_translation(qa_model, tmp_path, monkeypatch):
    def as_relu(x: onnxscript.FLOAT, approximate: str = "none"):
        return onnxscript.opset18.Relu(x)

    monkeypatch.setattr(private_api, "decomposition_of", lambda operator: None)  # which would be its remedy
    monkeypatch.setattr(translations, "_gelu", as_relu)

    with pytest.raises(onnxproof.AtolError) as caught:
        onnxproof.export(qa_model, tmp_path / "out", cache=False, tracer="export")

    finding = caught.value.report.findings[0]
    assert "translation of aten.gelu.default" in finding.message
    assert (finding.stage, finding.module) == ("translation", "bert.encoder.layer.0.intermediate.intermediate_act_fn")


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("encoder.layers.0.dense/MatMul_1", "encoder.layers.0.dense"),
        ("/encoder/layers/layers.0/dense/MatMul", "encoder.layers.0.dense"),
        ("/wrapper/encoder/layers.0/dense_1/MatMul", "encoder.layers.0.dense"),
        ("/layers.0/dense/MatMul", "encoder.layers.0.dense"),
        ("/encoder/layers.0/renamed/Add", "encoder.layers.0"),
        ("/Split", ""),
        ("MatMul_7", None),
    ],
)
def test_a_nodes_module_is_read_from_its_name(name, module):
    node = onnx.helper.make_node("MatMul", ["a"], ["b"], name)

    assert owners([node], {"", "encoder", "encoder.layers.0", "encoder.layers.0.dense"}) == [module]
    assert (scope_of(node) is None) == (module is None)
