import inspect
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import typer
from support.command_line import run_onnxproof

import onnxproof
from onnxproof import Report
from onnxproof.cli.main import app
from onnxproof.keywords import ExportKeywords, VerifyKeywords
from onnxproof.views.command import command_from_arguments, command_from_call


def command_of(function, *arguments, **options):
    keywords = ExportKeywords if function is onnxproof.export else VerifyKeywords
    return command_from_call(function.__name__, arguments, keywords, options)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("verify m --token secret o", "verify m o"),
        ("verify m o --token=secret --seed 1", "verify m o --seed 1"),
        ("export m o", "export m o --overwrite"),
        ("export --overwrite m o", "export --overwrite m o"),
        ("export -- -m o", "export --overwrite -- -m o"),
    ],
)
def test_the_token_is_dropped_and_an_export_may_overwrite(given, expected):
    assert command_from_arguments(given.split()) == f"onnxproof {expected}"


def test_a_shell_reads_back_the_same_words():
    words = ["a b", "it's", "$HOME `pwd`; *", "", "new\nline's \\ \x1b1", "stray \udcff", "modèle\u202e"]
    command = command_from_arguments(words)
    echoed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"])
    assert command.isprintable()
    assert [os.fsdecode(word) for word in echoed.split(b"\0")[1:-1]] == words


def test_a_python_call_becomes_flags():
    options = {
        "name_map": {"ids": "input_ids"},
        "inputs": [Path("a.txt"), "b.txt"],
        "input_shapes": {"x": (1, 16)},
        "val_range": {"x": (None, 1.5)},
        "atol": {"logits": 1e-4},
        "budget": 0,
        "thorough": True,
        "shapes": {"batch_size": np.int64(3)},
        "token": "secret",
    }
    assert command_of(onnxproof.verify, "-m", Path("my out"), **options) == (
        "onnxproof verify ./-m 'my out' --map ids=input_ids --inputs a.txt --inputs b.txt --input-shapes 'x:[1,16]' "
        "--val-range 'x:[,1.5]' --atol logits:0.0001 --budget 0 --thorough --batch_size 3"
    )


@pytest.mark.parametrize("function", [onnxproof.export, onnxproof.verify])
def test_every_keyword_has_its_flag(function):
    changed = {"shapes": {"width": 8}, "config": None, "dynamic_axes": False if function is onnxproof.export else None}
    for name, parameter in list(inspect.signature(function).parameters.items())[2:]:
        changed.setdefault(name, not parameter.default if isinstance(parameter.default, bool) else "x")
    used = {word for word in shlex.split(command_of(function, "m", "o", **changed)) if word.startswith("--")}
    parameters = typer.main.get_command(app).commands[function.__name__].params
    assert used <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (object(), {}),
        ("m", {"inputs": {"x": [1, 2]}}),
        ("m", {"inputs": [{"x": np.ones(2)}]}),
        ("m", {"dynamic_axes": {"x": [0]}}),
        ("m", {"config": object()}),
    ],
)
def test_objects_in_memory_give_no_command(model, options):
    assert command_of(onnxproof.verify, model, "o", **options) is None


def test_the_recorded_command_repeats_the_run(qa_checkpoint, tmp_path):
    graph, path = tmp_path / "it's damaged.onnx", tmp_path / "report.json"
    graph.write_bytes(b"not a graph")
    first = onnxproof.verify(qa_checkpoint, graph, seed=3, token="secret", report=path)
    path.unlink()
    assert run_onnxproof(*shlex.split(first.command)[1:], "--token", "secret").returncode == 1
    assert Report.load(path) == first
    assert "secret" not in path.read_text()
