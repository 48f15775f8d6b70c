import re
import shutil
import signal
import socket

import pytest
from batch import batch_zoo as zoo
from batch.batch_zoo import pair, read_summary, run_here, save_zoo, verdicts, write_manifest
from support.command_line import run_onnxproof

from onnxproof.batch import ray_session
from onnxproof.batch.run import BatchOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Report
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession

TOKEN = "not-a-real-token"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = save_zoo(tmp_path_factory.mktemp("my zoo"))
    missing = f'[[verify]]\nname = "missing"\nmodel = "./[red]{TOKEN}.onnx"\nonnx = "right.onnx"\n'
    manifest = write_manifest(folder, pair("right"), pair("wrong"), missing)
    return folder, run_onnxproof("batch", manifest, folder / "out", "--token", TOKEN)


def test_every_job_gets_its_verdict_and_its_reports(first_run):
    folder, run = first_run
    assert run.returncode == 1, run.stderr
    assert verdicts(folder / "out") == {"right": "pass", "wrong": "fail", "missing": "error"}
    assert "FAIL: 1 fail, 1 error, 1 pass." in run.stdout and "[3/3]" in run.stderr
    assert "./[red]***.onnx does not exist" in run.stdout
    for job in read_summary(folder / "out")["jobs"][:2]:
        assert Report.load(folder / "out" / job["report"]).verdict == job["verdict"]
    links = re.findall(r'<a href="(.*?)"', (folder / "out" / "summary.html").read_text(encoding="utf-8"))
    assert len(links) == 7 and all((folder / "out" / link).is_file() for link in links)
    assert not any(TOKEN in path.read_text(encoding="utf-8") for path in (folder / "out").glob("summary.*"))


def test_a_rerun_of_a_moved_zoo_repeats_only_what_is_damaged(first_run, tmp_path):
    folder = shutil.copytree(first_run[0], tmp_path / "moved")
    (folder / "out" / "right" / "report.html").write_text("cut short")
    jobs = run_here(write_manifest(folder, pair("right"), pair("wrong")), folder / "out")
    assert [(job.verdict, job.reused) for job in jobs.values()] == [("pass", False), ("fail", True)]


def test_an_export_is_published_reused_and_known_to_be_damaged(qa_checkpoint, tmp_path):
    manifest = write_manifest(tmp_path, f"{qa_checkpoint}\n", name="zoo.txt")
    (job,) = run_here(manifest, tmp_path / "out").values()
    assert (job.verdict, job.folder) == ("pass", f"{job.name}/model"), job.reason
    assert run_here(manifest, tmp_path / "out")[job.name].reused
    (tmp_path / "out" / job.folder / "model.onnx").write_bytes(b"cut short")
    assert not run_here(manifest, tmp_path / "out", timeout=0.01)[job.name].reused


def test_a_job_that_ran_out_of_time_is_tried_again(tmp_path):
    manifest = write_manifest(save_zoo(tmp_path), pair("endless"))
    for limit in (0.01, 0.02):
        job = run_here(manifest, tmp_path / "out", timeout=limit)["endless"]
        assert job.verdict == "error" and f"time limit of {limit} s" in job.reason


def test_a_crash_stops_no_other_job_and_ctrl_c_keeps_what_is_finished(tmp_path):
    shutil.copy(save_zoo(tmp_path) / "endless.onnx", tmp_path / "crashing.onnx")
    manifest = write_manifest(tmp_path, pair("crashing"), pair("right"), pair("endless"))
    (scratch := tmp_path / "scratch").mkdir()
    with zoo.started_batch(manifest, tmp_path / "out", "--jobs", "1", TMPDIR=str(scratch)) as batch:
        crashing = zoo.job_process(batch, "crashing.onnx")
        processes = batch.children(recursive=True)
        crashing.send_signal(signal.SIGKILL)
        zoo.job_process(batch, "endless.onnx")
        processes += batch.children(recursive=True)
        batch.send_signal(signal.SIGINT)
        assert batch.wait() == 130
    assert verdicts(tmp_path / "out") == {"crashing": "error", "right": "pass", "endless": "pending"}
    assert "killed" in read_summary(tmp_path / "out")["jobs"][0]["reason"]
    assert zoo.all_gone(processes) and not list(scratch.glob("onnxproof*"))
    assert run_here(write_manifest(tmp_path, pair("right")), tmp_path / "out")["right"].reused


def test_onnx_runtime_keeps_to_the_jobs_share_of_the_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    session = OnnxRuntimeSession(zoo.save_operator(tmp_path / "graph.onnx"))
    assert session._session.get_session_options().intra_op_num_threads == 1


def test_a_bad_manifest_stops_before_any_work(tmp_path):
    run = run_onnxproof("batch", write_manifest(tmp_path, pair("a"), pair("b", "sead = 1")), tmp_path / "out")
    assert run.returncode == 2 and "entry 2" in run.stderr and "'seed'" in run.stderr
    assert not (tmp_path / "out").exists()


def test_without_ray_the_install_command_is_given(monkeypatch):
    monkeypatch.setattr(ray_session, "find_spec", lambda name: None)
    with pytest.raises(OnnxproofError, match=r"pip install 'onnxproof\[ray\]'"):
        BatchOptions(ray="local")


def test_a_cluster_that_is_not_there_is_reported_at_once(tmp_path):
    manifest = write_manifest(tmp_path, pair("a"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(OnnxproofError, match="No Ray cluster answers"):
            run_here(manifest, tmp_path / "out", ray=f"127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(OnnxproofError, match="HOST:PORT"):
        run_here(manifest, tmp_path / "out", ray="loacl")
