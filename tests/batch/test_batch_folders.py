import shutil
from pathlib import Path

import pytest
from batch.batch_zoo import jobs_of, write_manifest

from onnxproof.batch.folder_owners import in_their_folders
from onnxproof.batch.job_folder import JobFolder
from onnxproof.batch.output_folder import claimed
from onnxproof.batch.survey import Survey
from onnxproof.core.batch_summary import JobResult, Summary
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import FileRecord, Report
from onnxproof.views.batch_summary import summary_html

HERE = Path(__file__).parent


def result(verdict, **fields):
    return JobResult(**{"name": "a", "command": "export", "model": "a", "reason": ""} | fields, verdict=verdict)


def exported(folder, *names):
    """As an export leaves it, with a report that lists the files."""
    folder.mkdir()
    for name in names:
        (folder / name).write_text("ours")
    files = tuple(FileRecord(path=name, bytes=4, sha256="") for name in names)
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
    assert folder.begin() is True
    assert {path.name for path in folder.path.rglob("*")} == {
        *("onnxproof-job.json", "model", "model.onnx", "onnxproof.json")
    }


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
    with claimed(tmp_path), pytest.raises(OnnxproofError, match="Another batch"), claimed(tmp_path):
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
        jobs = in_their_folders(jobs_of(write_manifest(tmp_path, "\n".join(models), name="zoo.txt")), tmp_path)
        for job in jobs:
            folder = JobFolder(tmp_path / job.name)
            folder.begin()
            folder.report.touch()
            folder.finish(job.result("pass", ""), Survey(None, 0, {}), lasting=False)
        return [job.name for job in jobs]

    assert placed("a/runs/best", "b/runs/best") == ["runs--best", "runs--best-2"]
    assert placed("c/runs/best", "b/runs/best") == ["runs--best-3", "runs--best-2"]
    assert placed("b/runs/best", "a/runs/best") == ["runs--best-2", "runs--best"]
