"""The command line, from outside."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support.command_line import command, run_onnxproof

from onnxproof import Report
from onnxproof.cli.main import main


def test_a_piped_export_is_plain_and_quiet(qa_checkpoint, tmp_path):
    name = "[red]modèle \x1b[2J"
    shutil.copytree(qa_checkpoint, tmp_path / name)
    result = run_onnxproof("export", "-m", name, "out", "--report", "report.json", "--no-cache", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    stages = {"Loading the model", "Tracing", "Writing", "Loading the graph", "Checking", "Auditing the weights"}
    assert {line.removesuffix("...") for line in result.stderr.splitlines()} == stages
    lines = result.stdout.splitlines()
    assert "\x1b" not in result.stdout
    assert lines[0] == r"[red]modèle \x1b[2J (transformers, question-answering)"
    assert lines[2].split()[:5] == ["output", "worst", "error", "limit", "cases"]
    assert lines[-2].startswith("PASS: ")
    assert Report.load(tmp_path / "report.json").cases == Report.load(tmp_path / "out" / "onnxproof.json").cases


def test_a_failure_exits_with_1_and_is_reported_though_nobody_reads_the_output(qa_checkpoint, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"not a graph")
    arguments = ("verify", qa_checkpoint, tmp_path, "--report", tmp_path / "report.json")
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(command(*arguments), stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, b"")
    assert Report.load(tmp_path / "report.json").findings[0].kind == "invalid_graph"


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_export_leaves_no_file_and_no_child(qa_checkpoint, tmp_path, number, code):
    # Ctrl-C comes when most is under way; the other signal takes the same path, and so may come early.
    stage = "Tracing" if number == signal.SIGINT else "Loading the model"
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        command("export", qa_checkpoint, tmp_path / "out", "--no-cache"),
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job inherits an ignored Ctrl-C
    ) as process:
        assert any(line.startswith(stage) for line in process.stderr)
        while not (children := psutil.Process(process.pid).children(recursive=True)):
            assert process.poll() is None
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == code
    assert [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []
    assert list(tmp_path.iterdir()) == [scratch]
    assert list(scratch.glob("onnxproof*")) == []


@pytest.fixture
def run_here(monkeypatch, capsys, tmp_path):
    """`main` in this process, without its changes to the whole process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.disable", lambda level: None)
    monkeypatch.setattr("signal.signal", lambda number, handler: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnxproof", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("export ./absent out", "absent"),
        ("export MODEL", "MODEL OUTPUT"),
        ("export MODEL out --atol tight", "atol must be a number"),
        ("export MODEL out --atol nan", "0 or more"),
        ("export MODEL out --opset 3", "--opset is 3"),
        ("export MODEL out --seed -1", "--seed is -1"),
        ("export MODEL out --budget nan", "--budget is nan"),
        ("export MODEL out --batch_size 0", "at least 1"),
        ("export MODEL out --batch_size 1000000", "too large to run"),
        ("export MODEL out --task fill-masks", "fill-mask"),
        ("export MODEL out --report report.doc", "report.doc"),
        ("export MODEL out --colour", "--colour"),
        ("verify MODEL ./absent.onnx", "does not exist"),
        ("verify MODEL .", "holds no model.onnx"),
    ],
)
def test_bad_arguments_exit_with_2_and_a_short_message(run_here, qa_checkpoint, tmp_path, arguments, phrase):
    code, out, err = run_here(*(qa_checkpoint if word == "MODEL" else word for word in arguments.split()))
    assert (code, out) == (2, "")
    assert phrase in err
    assert len(err.splitlines()) <= 6
    assert "itself failed" not in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("unverified", 0), ("fail", 1), ("inconclusive", 3)])
def test_the_verdict_comes_last_and_sets_the_exit_code(run_here, monkeypatch, verdict, code):
    subject = {"source": "model", "framework": "pt", "library": "transformers"}
    report = Report(verdict=verdict, reason="[bold]why", model=subject)
    monkeypatch.setattr("onnxproof.workflows.verify.verify_model", lambda *arguments: report)
    exit_code, out, _ = run_here("verify", "model", "graph")
    assert (exit_code, out.splitlines()[-1]) == (code, f"{verdict.upper()}: [bold]why")


def test_help_imports_no_numeric_library():
    result = run_onnxproof("export", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert imported.isdisjoint({"numpy", "torch", "transformers", "onnx", "onnxruntime"})
