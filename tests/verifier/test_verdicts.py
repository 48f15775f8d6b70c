"""What passes, what cannot be told, and what the user's tolerances change."""

import copy
import json
import signal
from functools import partial

import onnx
import pytest
import torch
from support.child_work import run_case_or_die
from support.graph_edits import edited, rewrite_input, rewrite_output

import onnxproof
from onnxproof import InconclusiveError, OnnxproofError, Report
from onnxproof.verifier import candidate_runs


def test_a_text_model_is_tried_on_many_sizes_and_paddings(qa_report):
    agreed = [case for case in qa_report.cases if case.status == "agreed"]
    assert qa_report
    assert len(agreed) >= 12
    assert {"padded_right", "vocabulary_ends", "same_input_again"} <= {case.name for case in agreed}
    assert {1, 2, 3} <= {case.shapes["input_ids"][0] for case in agreed}
    assert {1, 16, 128} <= {case.shapes["input_ids"][1] for case in agreed}
    assert all({each.output for each in case.measurements} == {"start_logits", "end_logits"} for case in agreed)


def test_the_seed_alone_decides_the_evidence(qa_model, qa_export):
    first, again, other = (onnxproof.verify(qa_model, qa_export, seed=seed, budget=0) for seed in (7, 7, 8))
    assert first and other
    assert first.cases == again.cases != other.cases
    assert any("--thorough" in each.why for each in first.untested)


def with_head_output(model, change):
    model = copy.deepcopy(model)
    model.qa_outputs.register_forward_hook(lambda module, inputs, output: change(output))
    return model


@pytest.mark.parametrize(
    ("change", "phrase"),
    [(lambda logits: logits + torch.rand_like(logits), "is random"), (lambda logits: logits * torch.nan, "is NaN")],
    ids=["random", "nan"],
)
def test_an_unusable_original_is_inconclusive(qa_model, qa_export, change, phrase):
    report = onnxproof.verify(with_head_output(qa_model, change), qa_export, budget=0)
    assert (report.verdict, report.findings, bool(report)) == ("inconclusive", (), False)
    with pytest.raises(InconclusiveError, match=phrase):
        report.raise_for_verdict()


def test_an_output_that_is_always_zero_shows_nothing(qa_model, qa_export):
    with edited(qa_export / "model.onnx") as model:
        rewrite_output(model, "end_logits", "wrong = Sub(right, right)")
    original = with_head_output(qa_model, lambda logits: logits * torch.tensor([1.0, 0.0]))
    report = onnxproof.verify(original, qa_export, budget=0)
    assert report.verdict == "inconclusive"
    assert "end_logits is zero in every case" in report.reason


@pytest.fixture
def shifted_export(qa_export):
    with edited(qa_export / "model.onnx") as model:
        rewrite_output(model, "end_logits", "shift = Constant<value_float = 0.01>()\nwrong = Add(right, shift)")
    return qa_export


@pytest.mark.parametrize(
    ("atol", "failing", "rules"),
    [
        (0.02, set(), {"user"}),
        (["0.02", "end_logits:0.005"], {"end_logits"}, {"user"}),
        ({"end_logits": 0.02}, set(), {"user", "calibrated"}),
    ],
)
def test_the_most_specific_tolerance_decides(qa_model, shifted_export, atol, failing, rules):
    report = onnxproof.verify(qa_model, shifted_export, atol=atol, budget=0)
    assert report.verdict == ("fail" if failing else "pass")
    assert {finding.output for finding in report.findings} == failing
    assert {each.rule for case in report.cases for each in case.measurements} == rules


def test_a_tolerance_for_no_output_is_refused(qa_model, qa_export):
    with pytest.raises(OnnxproofError, match="Did you mean 'end_logits'"):
        onnxproof.verify(qa_model, qa_export, atol={"end_logit": 1})


def test_an_infinite_tolerance_excuses_no_nan_and_the_report_stays_strict_json(qa_model, qa_export, tmp_path):
    with edited(qa_export / "model.onnx") as model:
        rewrite_output(model, "end_logits", "zero = Sub(right, right)\nwrong = Div(zero, zero)")
    path = tmp_path / "reports" / "report.json"
    report = onnxproof.verify(qa_model, qa_export, atol=float("inf"), budget=0, report=path)
    assert [finding.kind for finding in report.findings] == ["not_finite"]
    assert json.loads(path.read_text(), parse_constant=pytest.fail)["options"]["atol"] == "inf"
    assert Report.load(path) == report


def test_what_another_exporter_chose_is_listed_and_is_no_fault(qa_model, qa_export):
    with edited(qa_export / "model.onnx") as model:
        del model.metadata_props[:]
        for value in model.graph.input:
            value.type.tensor_type.shape.dim[0].dim_value = 1
        rewrite_input(model, "input_ids", "wrong = Cast<to = 7>(input_ids)")
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    report = onnxproof.verify(qa_model, qa_export / "model.onnx", budget=0)
    assert report, report.reason
    assert "batch_size other than 1" in [each.what for each in report.untested]
    assert any("input_ids as int32" in note for note in report.notes)


@pytest.mark.parametrize(
    ("name", "verdict", "phrase"), [("SIGSEGV", "fail", "died of SIGSEGV"), ("SIGKILL", "inconclusive", "memory")]
)
def test_a_dying_runtime_becomes_a_verdict(qa_model, qa_export, monkeypatch, name, verdict, phrase):
    monkeypatch.setattr(candidate_runs, "run_case", partial(run_case_or_die, getattr(signal, name), "batch_size=3"))
    report = onnxproof.verify(qa_model, qa_export, budget=0)
    assert report.verdict == verdict
    assert phrase in report.reason
    assert [case.name for case in report.cases if case.status != "agreed"] == ["batch_size=3"]
