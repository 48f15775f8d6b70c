"""Runs every command and Python example of the docs, with onnxproof installed from a wheel outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from documentation.pages import PAGES, ROOT, blocks_in, commands_in
from documentation.readers_folder import fill

pytestmark = pytest.mark.slow

# What the text beside a command promises, where that is no pass. The tests have no GPU and no cluster.
OTHER_ENDS = {
    "actual.npz": (1, "Worst at index [1, 2]: actual 6.002"),
    "1e-12": (1, "FAIL"),
    "tight.failed/failing_cases": (1, "FAIL"),
    "cuda": (2, "CUDAExecutionProvider"),
    "cuda:1": (2, "CUDAExecutionProvider"),
}
_MODEL = """
import transformers
model = transformers.AutoModelForSequenceClassification.from_pretrained("MODEL")
tokenizer = transformers.AutoTokenizer.from_pretrained("MODEL")
"""
# The names that a page's Python examples take as given.
GIVEN = {
    "tutorial.md": """
name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
onnxproof.export(name, "models/sst2", layout="hub", quantize="int8")
""",
    "python-api.md": _MODEL + "import numpy\nlogits = numpy.load('desired.npz')['logits']",
    "from-optimum.md": _MODEL + "from onnxproof import DummyInputGenerator",
    "pytorch.md": """
import torch
from net import Net
class Text(torch.nn.Embedding):
    def forward(self, ids, mask):
        return super().forward(ids) * mask[..., None]
class Scaled(Net):
    def forward(self, x, scale):
        return super().forward(x) * scale
module, encoder, scaled, x = Net(), Text(9, 4), Scaled(), torch.randn(2, 3, 8, 8)
ids_a, ids_b = torch.randint(9, (2, 5)), torch.randint(9, (3, 7))
mask_a, mask_b = ids_a > 2, ids_b > 2
torch.onnx.export(scaled.eval(), (x, 2.0), "scaled.onnx")
""",
    "ci.md": "",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source, target = folder / "source", folder / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    shutil.copytree(ROOT / "requirements", source / "requirements")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", target, *folder.glob("*.whl")], check=True)
    return target


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("reader"))


@pytest.fixture
def run(installed, filled, tmp_path):
    folder, environment = shutil.copytree(filled, tmp_path / "reader"), os.environ | {"PYTHONPATH": str(installed)}
    (tmp_path / "node_modules").symlink_to(ROOT / "tests/browser/node_modules")
    return lambda *words: subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_wheel_is_what_runs(run, installed):
    location = run(sys.executable, "-c", "import onnxproof; print(onnxproof.__file__)").stdout
    assert Path(location.strip()).is_relative_to(installed)


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_the_commands_of_a_page_run_in_order(page, run, installed):
    for command in commands_in(page):
        code, text = next((OTHER_ENDS[word] for word in command if word in OTHER_ENDS), (0, ""))
        result = run(installed / "bin/onnxproof", *(word.replace("HOST:6379", "local") for word in command))
        assert (result.returncode, text in result.stdout + result.stderr) == (code, True), (command, result)


@pytest.mark.parametrize("name", GIVEN)
def test_the_python_examples_of_a_page_run_in_order(name, run):
    blocks = [block for block in blocks_in(ROOT / "docs" / name, "python") if ", *, " not in block]  # no signature
    tests = "[each() for name, each in list(vars().items()) if name.startswith('test_')]"
    result = run(sys.executable, "-c", "\n".join(["import onnxproof", GIVEN[name], *blocks, tests]))
    assert (bool(blocks), result.returncode) == (True, 0), result.stderr
