"""Output that nobody can read changes neither the exit code nor the files."""

import os
import subprocess

import pytest
from support.command_line import command
from support.onnx_graphs import save_graph

from onnxproof import Report


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
@pytest.mark.parametrize("redirection", [">/dev/full", ">&- 2>&-", "--verbose 2>&1"])
def test_the_verdict_and_the_report_survive(tmp_path, redirection):
    graph = save_graph(tmp_path / "a.onnx", "g (float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }")
    reader, writer = os.pipe()
    os.close(reader)
    arguments = command("verify", graph, graph, "--report", tmp_path / "r.json")
    with os.fdopen(writer) as unread:
        shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *arguments]
        run = subprocess.run(shell, stdout=unread, stderr=subprocess.PIPE, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert Report.load(tmp_path / "r.json").verdict == "pass"
    assert ("Cannot write to standard output" in run.stderr) == ("full" in redirection)
