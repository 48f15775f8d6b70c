import subprocess
import sys

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from onnxproof.cli.main import compare
from onnxproof.core.errors import OnnxproofError


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(compare)

    def run(actual, desired, *options):
        np.savez(tmp_path / "actual.npz", **actual)
        np.savez(tmp_path / "desired.npz", **desired)
        return CliRunner().invoke(app, [str(tmp_path / "actual.npz"), str(tmp_path / "desired.npz"), *options])

    return run


def test_repeated_tolerances_pass(run):
    result = run({"a:0": [1.5], "b": [2.01]}, {"a:0": [1.0], "b": [2.0]}, "--atol", "a:0:0.6", "--atol", "0.1")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1].split() == ["a:0", "[1]", "0.5", "0.6", "0", "0"]
    assert result.stdout.endswith("PASS: 2 of 2 arrays agree\n")


def test_every_kind_of_difference_is_explained(run):
    result = run({"a": [1.0, 2.5], "b": [1], "new": 1}, {"a": [1.0, 2.0], "b": [[1.0]], "old": 1})
    assert result.exit_code == 1
    for expected in (
        "Worst at index [1]: actual 2.5, desired 2.0",
        "Would pass with rtol=1e-05, atol=0.51",
        "Shapes differ: actual [1], desired [1, 1]",
        "Types: actual int64, desired float64",
        "Missing from actual: old",
        "Only in actual: new",
        "FAIL: 0 of 4 arrays agree",
    ):
        assert expected in result.stdout


def test_only_nan_is_inconclusive(run):
    result = run({"a": [np.nan]}, {"a": [np.nan]})
    assert result.exit_code == 3
    assert "nothing to compare" in result.stdout


def test_a_difference_among_many_arrays_comes_first(run):
    desired = {f"layer{number}": [0.0] for number in range(100)}
    lines = run(desired | {"layer99": [1.0]}, desired).stdout.splitlines()
    assert lines[1].startswith("layer99")
    assert "... and 80 more" in lines


def test_names_and_values_stay_text(run):
    name = "[/red]:smile:\x1b[2J\u202e"
    result = run({name: ["\x1b[1m"], name + "2": 1}, {name: ["x"]})
    assert result.stdout.count(r"[/red]:smile:\x1b[2J\u202e") == 3
    assert "\x1b" not in result.stdout


def test_errors_are_left_to_the_caller(run):
    assert isinstance(run({"a": 1}, {"a": 1}, "--rtol", "tight").exception, OnnxproofError)


def test_importing_the_command_does_not_import_numpy():
    code = "import sys, onnxproof.cli.main; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
