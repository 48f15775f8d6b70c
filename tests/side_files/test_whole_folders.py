"""Side files in `export` and `verify`: which folders are looked at, and what a finding there sets off."""

import shutil
from pathlib import Path

import pytest
from support.side_folders import changed, write

import onnxproof
from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.targets import table
from onnxproof.targets.side_files import side_file_places

CASED = changed("tokenizer_config.json", do_lower_case=False)


@pytest.fixture(scope="module")
def model(qa_checkpoint):
    """A model object that knows its tokenizer's folder."""
    from transformers import BertForQuestionAnswering

    return BertForQuestionAnswering.from_pretrained(qa_checkpoint)


@pytest.mark.parametrize(
    ("files", "root", "graph", "expected"),
    [
        (["config.json"], "", "onnx/model.onnx", ["", "onnx"]),
        (["config.json"], "onnx", "onnx/model.onnx", ["", "onnx"]),
        (["config.json", "onnx/config.json"], "onnx", "onnx/model.onnx", ["onnx"]),
        (["tokenizer.json"], "onnx", "onnx/model.onnx", ["onnx"]),
        (["config.json"], "other", "other/model.onnx", ["other"]),
    ],
)
def test_the_folder_above_counts_only_as_a_repositorys_root(tmp_path, files, root, graph, expected):
    write(tmp_path, dict.fromkeys(files, "{}"))
    bundle = Bundle(tmp_path / root, (GraphSet.of(tmp_path / graph),))
    assert side_file_places(bundle) == [tmp_path / each for each in expected]


def test_verify_of_one_file_finds_the_tokenizer_above_it(qa_checkpoint, qa_export, tmp_path):
    folder = shutil.copytree(qa_checkpoint, tmp_path / "repository")
    shutil.copytree(qa_export, folder / "onnx", ignore=shutil.ignore_patterns("*.json"))
    write(folder, {"tokenizer_config.json": {"do_lower_case": False}})
    report = onnxproof.verify(qa_checkpoint, folder / "onnx/model.onnx", budget=0)
    assert (report.verdict, [each.file for each in report.findings]) == ("fail", ["tokenizer_config.json"])
    assert report.reason.endswith("Delete tokenizer_config.json, which the original does not have.")
    assert report.findings[0].smallest_case is None
    assert {case.status for case in report.cases} == {"agreed"}
    with pytest.raises(onnxproof.OutputMatchError):
        report.raise_for_verdict()


def test_an_export_that_spoils_a_side_file_fails_once_and_is_not_traced_again(model, tmp_path, monkeypatch):
    hub = table.TARGETS["hub"]
    spoiling = table.Target(**vars(hub) | {"complete": lambda x: (x / "tokenizer.json").exists() and CASED(x)})
    monkeypatch.setitem(table.TARGETS, "hub", spoiling)
    with pytest.raises(onnxproof.OutputMatchError) as raised:
        onnxproof.export(model, tmp_path / "out", layout="hub", optimize="O1", budget=0)
    report = raised.value.report
    assert [(each.kind, each.file) for each in report.findings] == [("side_files", "tokenizer_config.json")]
    assert [check.verdict for check in report.checks] == ["fail", "pass"]
    assert not (Path(report.folder) / "failing_cases").exists()
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_published_conversion_passes_with_its_tokenizer():
    report = onnxproof.verify("sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2", budget=0)
    assert report.verdict == "pass"
    assert any("the tokenizer (all 30,522 tokens" in note for note in report.notes)
