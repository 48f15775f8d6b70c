"""What a release stored opens whole, and goes on doing its job. write_fixtures.py made the files; never edit them."""

import json
import shutil
from pathlib import Path

import pytest
from replay.replaying import VERSION_1, replay
from support.command_line import run_onnxproof
from support.graph_edits import edited, rewrite_output

import onnxproof
from onnxproof import Report
from onnxproof.batch.output_folder import JobRecord
from onnxproof.core.report import Summary
from onnxproof.saved_cases.manifest import read_manifest

RELEASED = Path(__file__).parent / "0.1.0"
REPORTS = {
    "variants.json": "pass",
    "diagnosed.json": "fail",
    "pipeline.json": "pass",
    "t5-onnx/onnxproof.json": "pass",
    "batch/out/wrong/report.json": "fail",
}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def stored(path):
    return json.loads(path.read_text(encoding="utf-8"))


def known_part(new, old):
    """`new` without the keys that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: known_part(new[key], old[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(known_part, new, old))
    return new


def assert_whole(record, path):
    assert known_part(json.loads(record.model_dump_json()), stored(path)) == stored(path)


@pytest.mark.parametrize(("name", "verdict"), REPORTS.items())
def test_a_report_opens_whole(name, verdict):
    report = Report.load(RELEASED / name)
    assert_whole(report, RELEASED / name)
    assert (report.verdict, bool(report)) == (verdict, verdict == "pass")
    assert Report.model_validate_json(report.model_dump_json()) == report


def test_a_stored_failure_raises_its_error():
    with pytest.raises(onnxproof.AtolError) as caught:
        Report.load(RELEASED / "diagnosed.json").raise_for_verdict()
    assert caught.value.report.findings[0].module == "bert.encoder.layer.0.intermediate.intermediate_act_fn"


@pytest.mark.parametrize("cases", [RELEASED / "t5-cases", VERSION_1 / "cases"], ids=["encoder-decoder", "one graph"])
def test_saved_cases_open_whole_and_pass_again(cases):
    path = cases / "onnxproof-cases.json"
    assert_whole(read_manifest(cases), path)
    report = replay(cases)
    assert report.verdict == "pass", report.reason
    assert {case.name for case in report.cases} >= {case["name"] for case in stored(path)["cases"]}


def test_saved_cases_still_find_a_fault_in_a_cached_step(copy):
    with edited(copy / "t5-onnx" / "decoder_with_past_model.onnx") as model:
        rewrite_output(model, "logits", "more = Constant<value_float = 1.01>()\nwrong = Mul(right, more)")
    finding = replay(copy / "t5-cases").findings[0]
    assert (finding.kind, finding.output) == ("tolerance", "logits")
    assert finding.step > 0


def test_a_batch_opens_whole():
    output = RELEASED / "batch" / "out"
    assert_whole(Summary.load(output / "summary.json"), output / "summary.json")
    for name in ("right", "wrong", "missing"):
        path = output / name / "onnxproof-job.json"
        assert_whole(JobRecord.model_validate_json(path.read_bytes()), path)


def test_a_batch_is_brought_up_to_date(copy):
    """The unchanged job is reused only under the stored library versions. The changed one must run again."""
    folder = copy / "batch"
    before = {job["name"]: job for job in stored(folder / "out" / "summary.json")["jobs"]}
    (folder / "out" / "wrong" / "notes.txt").write_text("mine")
    shutil.copy(folder / "right.onnx", folder / "wrong.onnx")
    result = run_onnxproof("batch", "zoo.toml", "out", cwd=folder)
    after = {job["name"]: job for job in stored(folder / "out" / "summary.json")["jobs"]}
    verdicts = {name: job["verdict"] for name, job in after.items()}
    assert verdicts == {"right": "pass", "wrong": "pass", "missing": "error"}, result.stderr
    assert all(after[name]["options"] == job["options"] for name, job in before.items())
    assert not after["wrong"]["reused"]
    assert Report.load(folder / "out" / "right" / "report.json") and Report.load(
        folder / "out" / "wrong" / "report.json"
    )
    assert (folder / "out" / "wrong" / "notes.txt").read_text() == "mine"


def test_overwrite_removes_the_unchanged_graphs_of_an_old_export(copy, qa_model):
    folder = copy / "t5-onnx"
    (folder / "encoder_model.onnx").write_text("edited")
    (folder / "notes.txt").write_text("mine")
    onnxproof.export(qa_model, folder, overwrite=True, verify=False)
    assert {path.name for path in folder.glob("*.onnx")} == {"model.onnx", "encoder_model.onnx"}
    assert [(folder / name).read_text() for name in ("encoder_model.onnx", "notes.txt")] == ["edited", "mine"]
