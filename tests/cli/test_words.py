"""What people read: the help, a printed report, and libraries' messages."""

import os
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from onnxproof import Report
from onnxproof.cli.main import app
from onnxproof.processes.hosts import Child, show_child_output

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_every_flag_whole_and_examples_that_parse(name):
    text = CliRunner().invoke(app, [name, "--help"], terminal_width=50).stdout
    flags = [flag for each in COMMANDS[name].params if not each.hidden for flag in each.opts if flag.startswith("-")]
    assert [flag for flag in flags if flag not in text] == []
    assert "<bool>" not in text
    examples = text.partition("Examples:\n")[2].splitlines()
    assert [COMMANDS[name].make_context(name, shlex.split(line)[2:]) for line in examples]


def test_a_printed_report_is_its_verdict():
    report = Report.load(Path(__file__).parents[1] / "released/0.1.0/diagnosed.json")
    assert str(report) == f"FAIL: {report.reason}"
    assert report.reason[:20] in repr(report) and len(repr(report)) < 200 + len(report.reason)


def test_a_childs_messages_cannot_steer_the_terminal(capsys):
    shown = show_child_output.set(True)
    try:
        with Child(int, 2) as child:
            child.call(os.write, b"\x1b[1;31mnode\t\x1b]0;title\x07\x1b[2J\n")
    finally:
        show_child_output.reset(shown)
    assert capsys.readouterr().err == "node\t\\x1b]0;title\\x07\\x1b[2J\n"
