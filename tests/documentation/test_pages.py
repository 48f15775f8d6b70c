"""The commands, flags, targets and links that the docs name exist. test_examples.py runs the commands."""

import inspect
import re
import shutil

import pytest
import typer
from documentation.pages import PAGES, ROOT, anchors_in, commands_in, prose_of

import onnxproof
from benchmarks import publishing
from onnxproof.cli.main import app

COMMANDS = typer.main.get_command(app).commands
FLAGS = {flag for command in COMMANDS.values() for parameter in command.params for flag in parameter.opts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_make_targets_exist(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    for name, *arguments in commands_in(page):
        COMMANDS[name].make_context(name, arguments)
    for target in re.findall(r"(?m)(?:`|^)make ([a-z][a-z-]*)(?=`| +#|$)", text):
        assert f"\n{target}:" in makefile


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_to_one_heading(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchors_in(target).count(anchor) == 1, f"{path}#{anchor}"


def test_the_manual_has_at_most_18_pages():
    assert len(list((ROOT / "docs").rglob("*.md"))) <= 18


def test_every_flag_and_every_page_is_documented():
    text = " ".join(page.read_text() for page in PAGES)
    parameters = [parameter for command in COMMANDS.values() for parameter in command.params]
    shown = [each.opts for each in parameters if each.opts[0].startswith("-") and not each.hidden]

    assert [flags for flags in shown if not any(flag in text for flag in flags)] == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_command_line_page_names_only_real_flags():
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", (ROOT / "docs/command-line.md").read_text()))
    assert named - FLAGS == {"--help", "--save-inputs"}  # the second is Polygraphy's


def test_the_files_that_the_contributors_page_names_exist():
    named = re.findall(r"`(?!build/)([\w/]+(?:\.py|/))`", (ROOT / "docs/contributing.md").read_text())
    assert len(named) > 40
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "src/onnxproof" / name).exists())] == []


def test_public_functions_document_every_argument():
    manager = onnxproof.TasksManager
    public = [getattr(onnxproof, name) for name in onnxproof.__all__]
    methods = [getattr(manager, name) for name in vars(manager) if not name.startswith("_")]
    for function in [*filter(inspect.isfunction, public), *methods]:
        described = re.findall(r"(?m)^ +\**(\w+): \S", inspect.getdoc(function) or "")
        assert set(inspect.signature(function).parameters) <= set(described), function.__name__


def test_each_benchmark_replaces_only_its_own_results(tmp_path, monkeypatch):
    from faults import scores
    from faults.catalogue import SUBJECTS
    from faults.real import run
    from faults.real import scores as real_scores
    from faults.trials import Trial

    from benchmarks import precision
    from benchmarks.coverage import table
    from benchmarks.operators import results

    page = shutil.copytree(ROOT / "docs", tmp_path / "docs") / "benchmarks.md"
    monkeypatch.setattr(publishing, "PAGE", page)
    monkeypatch.setattr(table, "load_result", lambda name: table.Result("refused" if name == "bert" else "pass", "a|b"))
    passed = Trial(0, "pass", "")

    scores.publish([scores.Result(SUBJECTS["mask_too_weak"], [passed])], [0], "command")
    real_scores.publish([run.Result("labels_exchanged", None, passed, passed)], "command")
    table.write_table()
    results.publish({"good": results.Result("pass"), "bad": results.Result("fail")})
    precision.publish([precision.Result(precision.WORK[0], (), ("too large",))])

    exceptions = [
        "seed on `mask_too_weak`",
        "| `labels_exchanged` | pass",
        r"| `bert` | refused | a\|b |",
        "`bad` (fail)",
    ]
    assert [text for text in exceptions if text not in page.read_text()] == []
    assert "`good`" not in page.read_text()
    assert "\ngood,pass," in (page.parent / "data/operators.csv").read_text()
    assert anchors_in(page) == anchors_in(ROOT / "docs/benchmarks.md")
