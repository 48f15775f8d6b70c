"""The output folder's rules, on stand-in files."""

import pytest

from onnxproof import OnnxproofError, Report
from onnxproof.core.folders import files_in
from onnxproof.core.report import OriginalRecord
from onnxproof.workflows.publishing import Destination
from onnxproof.workflows.reporting import file_records

FILES = {"model.onnx": "graph", "config.json": "{}"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    paths = [path for path in files_in(folder) if path.name != "onnxproof.json"]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def publish(output, files=FILES, verdict="pass", overwrite=False):
    with Destination(output, overwrite) as destination:
        write(destination.staging, files)
        destination.require_no_conflict()
        records = file_records(destination.staging, files_in(destination.staging))
        subject = OriginalRecord(source="model", framework="pt", library="transformers")
        return destination.publish(Report(verdict=verdict, reason="", model=subject, files=records))


def test_a_pass_is_published_with_its_report(tmp_path):
    output = tmp_path / "new" / "out"
    assert publish(output).folder == str(output)
    assert contents(output) == FILES
    assert Report.load(output / "onnxproof.json").folder is None
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("verdict", ["fail", "inconclusive"])
def test_anything_else_leaves_output_as_it_was(tmp_path, verdict):
    publish(tmp_path / "out")
    publish(tmp_path / "out", {"encoder_model.onnx": "first"}, verdict, overwrite=True)
    publish(tmp_path / "out", {"model.onnx": "second"}, verdict, overwrite=True)
    assert contents(tmp_path) == {"out/model.onnx": "graph", "out/config.json": "{}", "out.failed/model.onnx": "second"}
    assert Report.load(tmp_path / "out" / "onnxproof.json").verdict == "pass"


def test_a_failed_folder_that_the_user_touched_is_kept(tmp_path):
    publish(tmp_path / "out", verdict="fail")
    write(tmp_path / "out.failed", {"model.onnx": "mended"})
    assert publish(tmp_path / "out", verdict="fail").folder == str(tmp_path / "out.failed.1")
    assert contents(tmp_path / "out.failed")["model.onnx"] == "mended"


def test_overwrite_removes_only_our_own_old_graphs(tmp_path):
    output = tmp_path / "out"
    publish(output, FILES | {"model.onnx_data": "old", "decoder_model.onnx": "old"})
    users = {"notes.txt": "mine", "model_int8.onnx": "mine", "decoder_model.onnx": "edited"}
    write(output, users)
    publish(output, {"model.onnx": "new"}, overwrite=True)
    assert contents(output) == users | {"model.onnx": "new"}


@pytest.mark.parametrize(
    ("present", "overwrite", "phrase"),
    [
        ({"out/model.onnx": "mine"}, False, "--overwrite"),
        ({"out/config.json": "mine"}, False, "--overwrite"),
        ({"out/model.onnx/x": "mine"}, True, "is a folder"),
        ({"out/onnx": "mine"}, True, "is a file"),
        ({"out": "mine"}, True, "is a file"),
    ],
)
def test_a_conflict_is_refused_and_changes_nothing(tmp_path, present, overwrite, phrase):
    write(tmp_path, present)
    with pytest.raises(OnnxproofError, match=phrase):
        publish(tmp_path / "out", FILES | {"onnx/model.onnx": "graph"}, overwrite=overwrite)
    assert contents(tmp_path) == present
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
