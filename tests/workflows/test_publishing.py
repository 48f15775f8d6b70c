"""The output folder's rules, on stand-in files."""

import errno
import os
import shutil
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from support.sample_reports import report

import onnxproof
from onnxproof import OnnxproofError, Report
from onnxproof.core.folders import files_in, scratch_folder, sha256
from onnxproof.core.report import OriginalRecord
from onnxproof.saved_cases.saver import replacing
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


def publish(output, files=FILES, verdict="pass", overwrite=False, meanwhile=None):
    with Destination(output, overwrite) as destination:
        destination.require_no_conflict()
        write(destination.staging, files)
        destination.require_no_conflict()
        write(output, meanwhile or {})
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
    write(tmp_path / "out.failed", {"model.onnx": "fixed"})
    assert publish(tmp_path / "out", verdict="fail").folder == str(tmp_path / "out.failed.1")
    assert contents(tmp_path / "out.failed")["model.onnx"] == "fixed"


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


OLD = {"model.onnx": "old graph", "onnx/model.onnx": "old too", "vocab.txt": "old words", "config.json": "{}"}
NEW = {"model.onnx": "new graph", "unet/onnx/model.onnx": "new too", "config.json": "{}"}
MINE = {"notes.txt": "mine"}


def strike_at(step, fault, patch):
    """Call `fault` in place of the change to the file system with this number. Returns the changes so far."""
    calls = []

    def counted(change, *arguments, **options):
        calls.append(change)
        if len(calls) == step + 1:
            fault()
        return change(*arguments, **options)

    for name in ("rename", "replace", "mkdir", "rmdir", "unlink"):
        patch.setattr(os, name, partial(counted, getattr(os, name)))
    return calls


def killed_at(step, work):
    """Whether `work`, in a forked process, got far enough to be killed."""
    if (child := os.fork()) == 0:
        try:
            strike_at(step, partial(os._exit, 9), pytest.MonkeyPatch())
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


def assert_report_is_true(output):
    if (output / "onnxproof.json").exists():
        listed = {file.path: file.sha256 for file in Report.load(output / "onnxproof.json").files}
        assert listed == {name: sha256(output / name) for name in contents(output) if name not in MINE}


def earlier_export(folder):
    publish(folder / "out", OLD)
    write(folder / "out", MINE)
    return folder / "out"


def next_run(output):
    with Destination(output, False):
        pass


def test_an_error_at_any_step_leaves_the_old_export_or_the_new(tmp_path):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    kept = 0
    for step in count():
        output = earlier_export(tmp_path / str(step))
        with pytest.MonkeyPatch.context() as patch:
            calls, error = strike_at(step, fail, patch), None
            try:
                publish(output, NEW, overwrite=True)
            except (OnnxproofError, OSError) as caught:
                error = caught
        assert contents(output) == MINE | (OLD if error else NEW), step
        assert (output / "onnxproof.json").exists()
        assert_report_is_true(output)
        if error and "finished export" in str(error):
            assert contents(output.with_name("out.unpublished")) == NEW
            kept += 1
        next_run(output)
        assert not list(output.parent.glob(".*")), step
        if len(calls) <= step:
            break
    assert kept >= 7  # each file that goes or comes


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_at_any_step_loses_nothing_and_the_next_run_recovers(tmp_path):
    halfway = 0
    for step in count():
        output = earlier_export(tmp_path / str(step))
        killed = killed_at(step, partial(publish, output, NEW, overwrite=True))
        assert_report_is_true(output)
        if is_halfway := not (output / "onnxproof.json").exists():
            texts = {path.read_text() for path in output.parent.rglob("*.onnx")}
            assert texts == {"old graph", "old too", "new graph", "new too"}
            halfway += 1
        next_run(output)
        assert contents(output) == MINE | NEW or (contents(output) == MINE | OLD and not is_halfway), step
        assert_report_is_true(output)
        assert [path.name for path in output.parent.iterdir()] == ["out"]
        if not killed:
            break
    assert halfway >= 6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_recovery_replaces_nothing_that_the_user_wrote_after_the_kill(tmp_path):
    for step in count():
        output = earlier_export(tmp_path / str(step))
        assert killed_at(step, partial(publish, output, NEW, overwrite=True))
        if not (output / "model.onnx").exists():
            break
    write(output, {"model.onnx": "by hand"})
    next_run(output)
    assert (output / "model.onnx").read_text() == "by hand" and not (output / "onnxproof.json").exists()
    assert {"old graph", "new graph"} <= set(contents(output.with_name("out.recovered")).values())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_only_a_killed_runs_temporary_folder_is_cleared(tmp_path, monkeypatch):
    def die():
        with scratch_folder() as folder:
            write(folder, {"dead": ""})
            os._exit(9)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write(tmp_path, {"onnxproof-examples/mine": ""})
    with scratch_folder() as live:
        write(live, {"live": ""})
        assert killed_at(10**6, die) and list(tmp_path.rglob("dead"))
        with scratch_folder():
            assert (live / "live").exists() and not list(tmp_path.rglob("dead"))
    assert [path.name for path in tmp_path.iterdir()] == ["onnxproof-examples"]


def test_a_second_export_to_one_output_is_refused_at_once(tmp_path):
    output = tmp_path / "new" / "out"
    with Destination(output, False) as first:
        write(first.staging, FILES)
        assert not output.parent.exists()  # it could hide a Hub model of that name
        publish(output.with_name("other"))
        with pytest.raises(OnnxproofError, match="Another run is writing"), Destination(output, True):
            pytest.fail("the folder was taken twice")
        assert contents(first.staging) == FILES
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_export(tmp_path, overwrite):
    with pytest.raises(OnnxproofError, match=r"model\.onnx was written.*\(pass\) is in .*out\.unpublished"):
        publish(tmp_path / "out", overwrite=overwrite, meanwhile={"model.onnx": "mine"})
    assert contents(tmp_path / "out") == {"model.onnx": "mine"}
    assert contents(tmp_path / "out.unpublished") == FILES
    assert_report_is_true(tmp_path / "out.unpublished")


def test_a_config_that_changes_late_does_not_replace_the_checkpoints(tmp_path):
    write(tmp_path / "out", {"config.json": "{}"})
    with Destination(tmp_path / "out", False) as destination, pytest.raises(OnnxproofError, match="--overwrite"):
        write(destination.staging, FILES)
        destination.require_no_conflict()
        write(destination.staging, {"config.json": "completed"})
        destination.publish(report("pass"))
    assert contents(tmp_path / "out") == {"config.json": "{}"}


@pytest.mark.parametrize("weights", [{}, {"model.safetensors": "weights"}])
def test_overwrite_keeps_the_checkpoints_own_files(tmp_path, weights):
    own = {"vocab.txt": "words", "tokenizer_config.json": "plain"} | weights
    write(tmp_path, own)
    rewritten = {"tokenizer_config.json": "completed"}
    for _ in range(2):
        publish(tmp_path, {"onnx/model.onnx": "first", "vocab.txt": "words"} | rewritten, overwrite=True)
    if weights:  # as the first release wrote it
        older = Report.load(tmp_path / "onnxproof.json").model_dump_json(exclude={"preexisting"})
        (tmp_path / "onnxproof.json").write_text(older)
    publish(tmp_path, {"model.onnx": "second"}, overwrite=True)
    assert contents(tmp_path) == own | rewritten | {"model.onnx": "second"}


def test_the_output_and_its_subfolders_may_be_links(tmp_path):
    write(tmp_path, {"real/notes.txt": "mine", "graphs/model.onnx": "old"})
    (tmp_path / "out").symlink_to(tmp_path / "real")
    (tmp_path / "real" / "onnx").symlink_to(tmp_path / "graphs")
    publish(tmp_path / "out", {"onnx/model.onnx": "new"}, overwrite=True)
    assert contents(tmp_path / "graphs") == {"model.onnx": "new"}
    assert publish(tmp_path / "out", verdict="fail", overwrite=True).folder == str(tmp_path / "real.failed")


def test_overwrite_keeps_the_weights_of_an_edited_graph(tmp_path):
    publish(tmp_path, {"decoder_model.onnx": "graph", "decoder_model.onnx_data": "weights"})
    write(tmp_path, {"decoder_model.onnx": "edited"})
    publish(tmp_path, overwrite=True)
    assert contents(tmp_path) == FILES | {"decoder_model.onnx": "edited", "decoder_model.onnx_data": "weights"}


@pytest.mark.parametrize("name", ["out", "out/onnx"])
def test_a_read_only_folder_is_found_before_the_work(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir(parents=True)
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path / name)  # modes do not stop root
    with Destination(tmp_path / "out", True) as destination, pytest.raises(OnnxproofError, match="read-only"):
        destination.require_no_conflict("onnx")


def test_cases_may_be_saved_inside_the_output(tmp_path):
    cases = tmp_path / "out" / "cases"
    saved = Path(__file__).parents[1] / "replay" / "version_1" / "cases"
    for variant in ("fp16", "int8"):
        with replacing(cases) as staging:
            shutil.copytree(saved, staging / "unet")
            shutil.copytree(saved, staging / "unet" / variant)
            publish(tmp_path / "out", overwrite=True)
    with replacing(cases):
        pass
    assert {path.parent.name for path in cases.rglob("onnxproof-cases.json")} == {"unet", "int8"}
    assert not (cases / "unet" / "fp16").exists() and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("name", ["config.json", "onnxproof.json", "unet/config.json"])
def test_a_report_may_not_land_on_a_file_of_the_export(tmp_path, name):
    with pytest.raises(OnnxproofError, match="would replace a part of the export"):
        onnxproof.export(
            "no model", tmp_path / "out", report=[tmp_path / "out" / "report.json", tmp_path / "out" / name]
        )
