"""An environment that has only what requirements/replay.txt and ONNX Runtime bring."""

import os
import shutil
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from detection.checkpoint_folders import PLAIN, write
from packaging.requirements import Requirement
from replay.replaying import VERSION_1

import onnxproof

REQUIREMENTS = Path(__file__).parents[2] / "requirements"


def with_dependencies(lines):
    found, pending = {}, list(lines)
    while pending:
        wanted = Requirement(pending.pop())
        if wanted.name not in found and (wanted.marker is None or wanted.marker.evaluate({"extra": ""})):
            found[wanted.name] = distribution(wanted.name)
            pending += found[wanted.name].requires or ()
    return found.values()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    text = "".join((REQUIREMENTS / name).read_text() for name in ("replay.txt", "onnxruntime.txt"))
    packages = with_dependencies(line for line in text.splitlines() if not line.startswith("#"))
    tops = {file.parts[0]: package for package in packages for file in package.files if file.parts[0] != ".."}
    for name, package in tops.items():
        (site / name).symlink_to(package.locate_file(name))
    (site / "onnxproof").symlink_to(Path(onnxproof.__file__).parent)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    start = [folder / "bin/python", "-m", "onnxproof"]
    return lambda *words: subprocess.run([*start, *words], cwd=folder, env=environment, capture_output=True, text=True)


def test_it_replays_and_writes_a_page(run, tmp_path):
    cases = shutil.copytree(VERSION_1, tmp_path / "saved") / "cases"
    result = run("replay", cases, "--report", tmp_path / "report.html")
    assert (result.returncode, result.stdout.splitlines()[-1][:4]) == (0, "PASS"), result.stderr
    assert "PASS" in (tmp_path / "report.html").read_text().upper()


def test_an_export_says_what_to_install(run, tmp_path):
    result = run("export", write(tmp_path / "model", PLAIN), tmp_path / "out")
    assert result.returncode == 2
    assert "torch is not installed" in result.stderr and "pip install -r requirements/export.txt" in result.stderr
