"""The commands, flags, targets and links that the docs name exist. test_examples.py runs the commands."""

import re

import pytest
import typer
from documentation.pages import PAGES, ROOT, commands_in

from onnxproof.cli.main import app

COMMANDS = typer.main.get_command(app).commands
FLAGS = {flag for command in COMMANDS.values() for parameter in command.params for flag in parameter.opts}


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


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 40
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "src/onnxproof" / name).exists())] == []
