import json
import subprocess
import sys

import typer
from detection.checkpoint_folders import PLAIN, write
from typer.testing import CliRunner

from onnxproof.cli.main import detect


def run(*arguments):
    app = typer.Typer()
    app.command()(detect)
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False).stdout


def test_json(tmp_path):
    write(tmp_path / "inner", PLAIN)
    found = json.loads(run(tmp_path, "--json", "--subfolder", "inner", "--task", "masked-lm", "--cache_dir", tmp_path))
    assert (found["framework"], found["library"], found["task"]) == ("pt", "transformers", "fill-mask")
    assert found["weights"] == ["model.safetensors"]
    assert {"about": "task", "reason": "given by the user"} in found["evidence"]


def test_text_from_a_config_stays_text(tmp_path):
    write(tmp_path, PLAIN | {"config.json": {"architectures": ["[red]\x1b[2J\nBertModel"]}})
    lines = run(tmp_path).splitlines()
    assert [line.split()[0] for line in lines] == ["source", "framework", "library", "task", "weights"]
    assert lines[3].endswith(r"[red]\x1b[2J\nBertModel")


def test_a_folder_needs_no_heavy_import(tmp_path):
    script = (
        "import sys; from onnxproof.cli.main import detect; detect(sys.argv[1]);"
        "print({'torch', 'transformers', 'huggingface_hub', 'onnx'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, write(tmp_path, PLAIN)], text=True)
    assert output.splitlines()[-1] == "set()"
