"""Keeps the README and the docs true."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from support.command_line import run_onnxproof

from onnxproof.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
FLAGS = {flag for command in COMMANDS.values() for parameter in command.params for flag in parameter.opts}


def commands_in(page):
    blocks = "".join(re.findall(r"(?ms)^```.*?^```", page.read_text()))
    lines = re.findall(r"(?m)^(?:\$ |- run: )?onnxproof (.+)$", blocks)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_make_targets_and_links_exist(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    for name, *arguments in commands_in(page):
        COMMANDS[name].make_context(name, arguments)
    for target in re.findall(r"(?m)(?:`|^)make ([a-z][a-z-]*)(?=`| +#|$)", text):
        assert f"\n{target}:" in makefile
    for link in re.findall(r"\]\((?!http)([\w./-]+)[)#]", text):
        assert (page.parent / link).exists()


def test_every_flag_and_every_page_is_documented():
    text = " ".join(page.read_text() for page in PAGES)
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    shown = [each.opts for each in parameters if each.opts[0].startswith("-") and not each.hidden]

    assert [flags for flags in shown if not any(flag in text for flag in flags)] == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_command_line_page_names_only_real_flags():
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", (ROOT / "docs/command-line.md").read_text()))
    assert named - FLAGS == {"--help"}


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/libraries.md"])
def test_the_commands_on_published_models_pass(page, tmp_path):
    on_the_hub = [command for command in commands_in(ROOT / page) if re.fullmatch(r"\w[\w-]*/[\w.-]+", command[1])]

    assert on_the_hub
    for command in on_the_hub:
        result = run_onnxproof(*command, cwd=tmp_path)
        assert (result.returncode, "PASS" in result.stdout) == (0, True), result.stderr
