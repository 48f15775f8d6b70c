import os
import shutil
from pathlib import Path

import pytest
from batch.batch_zoo import write_manifest
from support.sample_reports import report

from onnxproof.batch import task
from onnxproof.batch.job import Job, Survey
from onnxproof.batch.manifest import read_manifest
from onnxproof.batch.output_folder import JobFolder, claimed, in_their_folders
from onnxproof.cli.main import COMMANDS
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import sha256
from onnxproof.core.report import Check, FileRecord, JobResult, Report, Summary
from onnxproof.views.html_report import summary_html
from onnxproof.views.report_files import write_reports

HERE = Path(__file__).parent


def result(verdict, **fields):
    return JobResult(**{"name": "a", "command": "export", "model": "a", "reason": ""} | fields, verdict=verdict)


def exported(folder, *names):
    """As an export leaves it, with a report that lists the files."""
    folder.mkdir()
    for name in names:
        (folder / name).write_text("ours")
    files = tuple(FileRecord(path=name, bytes=4, sha256=sha256(folder / name)) for name in names)
    report = Report.load(HERE.parent / "core" / "report_version_1.json").model_copy(update={"files": files})
    (folder / "onnxproof.json").write_text(report.model_dump_json())


@pytest.fixture
def folder(tmp_path):
    folder = JobFolder(tmp_path / "job")
    folder.begin()
    exported(folder.model, "model.onnx")
    return folder


def test_the_last_good_export_stays_and_leftovers_go(folder):
    exported(folder.path / "model.failed", "model.onnx")
    exported(folder.path / ".onnxproof-0123456789ab", "model.onnx")
    os.utime(folder.path / ".onnxproof-0123456789ab", (0, 0))
    assert folder.begin() is True
    assert {path.name for path in folder.path.rglob("*")} == {
        *("onnxproof-job.json", "model", "model.onnx", "onnxproof.json")
    }


def test_a_rerun_removes_no_graph_that_the_user_edited(folder):
    exported(folder.path / "model.failed", "model.onnx", "config.json")
    for name in ("model", "model.failed"):
        (folder.path / name / "model.onnx").write_text("mine")
    with pytest.raises(OnnxproofError, match=r"model\.onnx has changed"):
        folder.begin()
    (folder.model / "model.onnx").rename(folder.path / "mine.onnx")
    assert folder.begin() is True
    assert {path.name for path in (folder.path / "model.failed").iterdir()} == {
        "model.onnx",
        "config.json",
        "onnxproof.json",
    }


def test_a_rerun_sets_an_edited_report_aside(folder):
    for path in (folder.report, folder.html, folder.log):
        path.write_text("ours")
    folder.finish(result("pass"), Survey(None, 0, {}), lasting=False)
    folder.html.write_text("mine")
    folder.begin()
    assert {path.name for path in folder.path.iterdir()} == {"onnxproof-job.json", "model", "report.edited.html"}


@pytest.mark.parametrize(("obstacle", "lasting"), [("memory", False), ("time", False), ("evidence", True)])
def test_a_result_for_want_of_memory_or_time_is_not_reused(tmp_path, monkeypatch, obstacle, lasting):
    def supervise(job_task, *arguments):
        check = Check(verdict="inconclusive", reason="memory", obstacle=obstacle)
        write_reports(report("inconclusive", checks=[check]), [job_task.folder.report, job_task.folder.html])
        return 3

    monkeypatch.setattr(task, "_supervise", supervise)
    job = Job("job", "verify", ("a", "b"), tmp_path)
    assert task.run_task(task.JobTask(job, tmp_path, Survey("same", 0, {}))).verdict == "inconclusive"
    assert bool(JobFolder(tmp_path / "job").finished_result("same")) == lasting


def test_a_version_1_job_is_reused_and_can_run_again(tmp_path):
    folder = JobFolder(shutil.copytree(HERE / "job_version_1", tmp_path / "right"))
    assert folder.finished_result(folder.record().fingerprint).reused
    folder.begin()
    assert [path.name for path in folder.path.iterdir()] == ["onnxproof-job.json"]


def test_beside_a_users_file_the_export_may_replace_nothing(folder):
    (folder.model / "config.json").write_text("mine")
    assert folder.begin() is False
    assert {path.name: path.read_text() for path in folder.model.iterdir()} == {"config.json": "mine"}


@pytest.mark.parametrize("name", ["report.json", "log.txt", "model", "onnxproof-job.json"])
def test_a_users_file_in_a_jobs_place_is_kept(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(OnnxproofError, match=f"{name} is in the way"):
        JobFolder(tmp_path).begin()
    assert (tmp_path / name).read_text() == "mine"


def test_a_link_does_not_lead_out_of_the_output(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "job").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OnnxproofError, match="in the way"):
        JobFolder(tmp_path / "job").begin()
    assert not list((tmp_path / "elsewhere").iterdir())


@pytest.mark.parametrize("name", ["summary.json", "summary.html"])
def test_a_users_summary_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(OnnxproofError, match=name), claimed(tmp_path):
        pytest.fail("the folder was taken")


def test_one_batch_at_a_time(tmp_path):
    with claimed(tmp_path), pytest.raises(OnnxproofError, match="Another run"), claimed(tmp_path):
        pytest.fail("the folder was taken twice")


def test_a_version_1_summary_always_opens(tmp_path):
    shutil.copy(HERE / "summary_version_1.json", tmp_path / "summary.json")
    with claimed(tmp_path):
        summary = Summary.load(tmp_path / "summary.json")
    assert [job.verdict for job in summary.jobs] == ["pass", "fail", "error"]
    assert 'href="./wrong/report.html"' in summary_html(summary)


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (["inconclusive", "error", "fail"], "fail"),
        (["inconclusive", "error", "pass"], "error"),
        (["pass", "inconclusive"], "inconclusive"),
        (["unverified", "pass"], "pass"),
    ],
)
def test_the_worst_job_decides(found, verdict):
    assert Summary.of("zoo.txt", tuple(map(result, found)), {}).verdict == verdict


def test_users_text_stays_text():
    markup = '"><script>x</script>'
    job = result("error", model=markup, reason=markup, options=(markup,), html=markup)
    page = summary_html(Summary.of(markup, (job,), {}))
    assert "<script" not in page and "&lt;script&gt;" in page


def test_entries_whose_names_clash_keep_their_folders_when_the_manifest_changes(tmp_path):
    def placed(*models):
        jobs = in_their_folders(
            read_manifest(write_manifest(tmp_path, "\n".join(models), name="zoo.txt"), COMMANDS), tmp_path
        )
        for job in jobs:
            folder = JobFolder(tmp_path / job.name)
            folder.begin()
            folder.report.touch()
            folder.finish(job.result("pass", ""), Survey(None, 0, {}), lasting=False)
        return [job.name for job in jobs]

    assert placed("a/runs/best", "b/runs/best") == ["runs--best", "runs--best-2"]
    assert placed("c/runs/best", "b/runs/best") == ["runs--best-3", "runs--best-2"]
    assert placed("b/runs/best", "a/runs/best") == ["runs--best-2", "runs--best"]
