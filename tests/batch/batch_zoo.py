"""Pairs of tiny graphs, and ways to run a batch of them and to watch its processes."""

import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
from support.command_line import command
from support.onnx_graphs import save_graph

from onnxproof.batch.manifest import read_manifest
from onnxproof.batch.output_folder import in_their_folders
from onnxproof.batch.run import BatchOptions, run_batch
from onnxproof.cli.main import COMMANDS
from onnxproof.core.text import silent

_PATIENCE_SECONDS = 300
_ENDLESS = """
g (float[N, 4] x) => (float[N, 4] y) {
    y = Loop(trips, always, x) <body = step (int64 i, bool go, float[N, 4] a) => (bool again, float[N, 4] b) {
        again = Identity(go)
        b = Relu(a)
    }>
}"""


def save_operator(path, operator="Relu"):
    return save_graph(path, f"g (float[N, 4] x) => (float[N, 4] y) {{ y = {operator}(x) }}")


def save_zoo(folder):
    """Against original.onnx, `right` passes, `wrong` fails, and `endless` never answers."""
    for name, operator in {"original": "Relu", "right": "Relu", "wrong": "Abs"}.items():
        save_operator(folder / f"{name}.onnx", operator)
    save_graph(folder / "endless.onnx", _ENDLESS, {"trips": 2**62, "always": True})
    return folder


def pair(name, more=""):
    return f'[[verify]]\nmodel = "original.onnx"\nonnx = "{name}.onnx"\nno_diagnose = true\n{more}\n'


def write_manifest(folder, *entries, name="zoo.toml"):
    (folder / name).write_text("".join(entries), encoding="utf-8")
    return folder / name


def jobs_of(manifest):
    """With the names that they get in a new OUTPUT."""
    return in_their_folders(read_manifest(manifest, COMMANDS), manifest.parent / "no output")


def run_here(manifest, output, **options):
    summary = run_batch(manifest, read_manifest(manifest, COMMANDS), output, BatchOptions(**options), silent)
    return {job.name: job for job in summary.jobs}


def read_summary(output):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((output / "summary.json").read_text(encoding="utf-8"), parse_constant=refuse)


def verdicts(output):
    return {job["name"]: job["verdict"] for job in read_summary(output)["jobs"]}


@contextmanager
def started_batch(*arguments, **environment):
    """Whatever the test does, the batch is ended afterwards."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command("batch", *arguments), env=os.environ | environment, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()


def eventually(find):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def job_process(batch, source):
    """The job that reads `source`, among the batch's own descendants, once it has started a child of its own."""

    def find():
        assert batch.poll() is None, batch.communicate()
        for process in batch.children(recursive=True):
            with suppress(psutil.Error):
                if source in process.cmdline() and source not in process.parent().cmdline() and process.children():
                    return process
        return None

    return eventually(find)


def all_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return eventually(lambda: all(map(is_gone, processes)))
