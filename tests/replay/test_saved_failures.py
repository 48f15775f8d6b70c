"""A saved failure fails again for the same reason, and passes on the clean graph."""

import shutil
from pathlib import Path

import onnx
import pytest
from replay.replaying import faults, manifest_of, replay
from rich.console import Console
from support.graph_edits import change_weight, edited, rewrite_input, rewrite_output
from support.tiny_models import tiny_model

import onnxproof
from onnxproof.saved_cases import writing
from onnxproof.views.terminal import print_report
from onnxproof.workflows import building
from onnxproof.workflows.attempt import Freedom


def changed_weight(model):
    change_weight(model, (16, 16), lambda values: values.put(3, values.flat[3] + 0.01))


def extra_axis(model):
    rewrite_output(model, "end_logits", "last = Constant<value_ints = [2]>()\nwrong = Unsqueeze(right, last)")


def length_frozen_inside(model):
    rewrite_output(model, "end_logits", "traced = Constant<value_ints = [0, 16]>()\nwrong = Reshape(right, traced)")


def not_a_number(model):
    rewrite_output(model, "end_logits", "zero = Sub(right, right)\nwrong = Div(zero, zero)")


def frozen_batch(model):
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 2


def dropout_left_on(model):
    flags = "ratio = Constant<value_float = 0.3>()\ntraining = Constant<value = bool {1}>()"
    rewrite_output(model, "end_logits", f"{flags}\nwrong = Dropout(right, ratio, training)")


def missing_output(model):
    del model.graph.output[1]


def dropped_mask(model):
    text = "sizes = Shape(input_ids)\nwrong = ConstantOfShape<value = int64[1] {1}>(sizes)"
    rewrite_input(model, "attention_mask", text)
    model.graph.input.remove(next(value for value in model.graph.input if value.name == "attention_mask"))


KINDS = {
    changed_weight: "tolerance",
    extra_axis: "shape",
    length_frozen_inside: "crash",
    not_a_number: "not_finite",
    frozen_batch: "frozen_axis",
    dropout_left_on: "not_repeatable",
    missing_output: "output_count",
    dropped_mask: "input_count",
}


@pytest.mark.parametrize("plant", KINDS, ids=lambda plant: plant.__name__)
def test_a_saved_failure_fails_again_and_passes_when_fixed(qa_model, qa_report, qa_export, tmp_path, plant):
    with edited(qa_export / "model.onnx") as model:
        plant(model)
    report = onnxproof.verify(qa_model, qa_export, budget=0, save_cases=tmp_path / "cases")
    again = replay(tmp_path / "cases")
    assert (report.findings[0].kind, again.findings[0].kind, again.verdict) == (KINDS[plant], KINDS[plant], "fail")
    assert set(report.findings[0].cases) <= set(again.findings[0].cases)
    fixed = replay(tmp_path / "cases", qa_report.folder)
    assert fixed.verdict == "pass", fixed.reason
    assert len({case.shapes["input_ids"][0] for case in fixed.cases}) > 1


def test_a_cache_fault_fails_again_at_the_same_step(tmp_path):
    model = tiny_model("text-generation")
    onnxproof.export(model, tmp_path / "clean", budget=0, save_cases=tmp_path / "cases")
    assert replay(tmp_path / "cases").verdict == "pass"
    faulty = shutil.copytree(tmp_path / "clean", tmp_path / "faulty")
    with edited(faulty / "model.onnx") as graph:
        rewrite_input(graph, "past_key_values.1.value", 'wrong = Neg("past_key_values.1.value")')
    report = replay(tmp_path / "cases", faulty)
    assert [(kind, output, step) for kind, output, _, step in faults(report)] == [("tolerance", "logits", 1)]
    assert all((case.status == "differed") == (len(case.steps) > 1) for case in report.cases)


@pytest.fixture
def export_with_a_fault(qa_model, monkeypatch, tmp_path):
    check = building.check_bundle

    def check_after_damage(bundle, *rest):
        with edited(bundle.paths[0]) as model:
            length_frozen_inside(model)
        return check(bundle.renamed(Path), *rest)

    def export():
        with pytest.raises(onnxproof.GraphError) as raised:
            onnxproof.export(qa_model, tmp_path / "out", budget=0)
        return raised.value.report

    monkeypatch.setattr(building, "check_bundle", check_after_damage)
    monkeypatch.setattr(building, "Freedom", lambda *allowed: Freedom())  # each remedy's graph would be damaged too
    return export


def test_a_failed_export_saves_its_failing_cases(export_with_a_fault, qa_report, tmp_path, capsys):
    report = export_with_a_fault()
    failed = Path(report.folder)
    on_disk = {path.relative_to(failed).as_posix() for path in failed.rglob("*") if path.is_file()}
    assert on_disk == {record.path for record in report.files} | {"onnxproof.json"}
    print_report(report, Console())
    assert f"onnxproof replay {tmp_path / 'out.failed' / 'failing_cases'}" in capsys.readouterr().out
    cases = failed.rename(tmp_path / "moved") / "failing_cases"
    assert len(manifest_of(cases)["cases"]) < len(report.cases)
    again = replay(cases)
    assert again.findings[0].kind == "crash"
    assert report.findings[0].case in again.findings[0].cases
    fixed = replay(cases, qa_report.folder)
    assert fixed.verdict == "pass", fixed.reason
    assert "all other cases" in [each.what for each in fixed.untested]


def test_failing_cases_that_are_too_large_are_left_out(export_with_a_fault, monkeypatch):
    monkeypatch.setattr(writing, "MOST_BYTES", 100)
    report = export_with_a_fault()
    assert "No failing case was saved" in report.notes[-1]
    assert not Path(report.folder, "failing_cases").exists()
    assert onnx.load(Path(report.folder, "model.onnx")).graph.node
