import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onnxproof import Report

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_wheel_does_the_main_job_outside_the_checkout(qa_checkpoint, tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", installed, *tmp_path.glob("*.whl")], check=True)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(installed)}}
    location = subprocess.check_output([sys.executable, "-c", "import onnxproof; print(onnxproof.__file__)"], **outside)
    assert Path(location.decode().strip()).is_relative_to(installed)
    subprocess.run([installed / "bin" / "onnxproof", "export", qa_checkpoint, "out"], check=True, **outside)
    assert Report.load(tmp_path / "out" / "onnxproof.json")
