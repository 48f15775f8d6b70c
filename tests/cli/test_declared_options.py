"""One declaration gives an option its flag, its Python keyword and its key in a manifest."""

import inspect
from pathlib import Path

import pytest
import typer
from batch.batch_zoo import jobs_of, pair, write_manifest
from typer.testing import CliRunner

import onnxproof
from onnxproof.batch.manifest import keywords_of, options_of
from onnxproof.cli.flags import with_flags
from onnxproof.cli.main import app
from onnxproof.core.options import ExportOptions, LoadOptions, flags_of
from onnxproof.keywords import LAYOUTS, AllKeywords, ExportKeywords
from onnxproof.targets.table import TARGETS
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.option_records import option_records

_VALUES = {
    "dtype": "fp16",
    "quantize": "int8",
    "optimize": "O1",
    "atol": "0.5",
    "rtol": "0.5",
    "layout": "hub",
    "tracer": "export",
    "precision": "q4",
}
_BY_KIND = {int: "17", float: "0.5", str: "x", Path: "x"}


def keywords_from_flags(*arguments):
    seen = {}
    parser = typer.Typer()
    parser.command()(with_flags(AllKeywords)(lambda **options: seen.update(options)))
    result = CliRunner().invoke(parser, arguments)
    assert result.exit_code == 0, result.output
    return seen


def test_the_defaults_are_those_of_the_records():
    assert option_records({}) == option_records(keywords_from_flags())
    assert option_records({}) == (ExportOptions(), LoadOptions(), CheckOptions())


def test_the_layouts_on_offer_are_those_that_exist():
    assert tuple(TARGETS) == LAYOUTS


def test_every_flag_reaches_a_record():
    unused = []
    for flag in flags_of(AllKeywords):
        value = [] if flag.kind is bool else [_VALUES.get(flag.name, _BY_KIND[flag.kind])]
        others = ["--quantize", "int8"] if flag.name in ("calibration", "keep_float", "max_size") else []
        others += ["--inputs", "a.csv"] if flag.name == "column" else []
        with_flag = keywords_from_flags(*others, flag.spellings[-1], *value)
        if option_records(with_flag) == option_records(keywords_from_flags(*others)):
            unused.append(flag.name)
    assert unused == ["report", "original"]  # these go to the workflow or its caller


def test_an_entry_of_a_manifest_means_what_its_flags_mean():
    entry = {"verify": False, "no_cache": True, "width": 8, "atol": {"y": 1}, "inputs": "a.txt", "step_timeout": 5}
    chosen = [(options_of(ExportKeywords)[key], value) for key, value in entry.items()]
    flags = [flag for option, value in chosen for flag in option.flags(value)]
    export, load, check = option_records(keywords_of(chosen))
    assert (export, load, check) == option_records(keywords_from_flags(*flags))
    assert (export.verify, export.cache, load.shapes, check.timeout) == (False, False, {"width": 8}, 5)


def test_a_job_has_a_limit_for_a_step_beside_its_own(tmp_path):
    (job,) = jobs_of(write_manifest(tmp_path, pair("right", "timeout = 60\nstep_timeout = 5")))
    assert (job.timeout, job.flags) == (60, ("--no-diagnose", "--timeout=5"))


@pytest.mark.parametrize("command", ["verify", "replay"])
def test_a_timeout_must_be_above_zero(command, tmp_path):
    result = CliRunner().invoke(app, [command, str(tmp_path), str(tmp_path), "--timeout", "0"])
    assert "--timeout is 0.0" in str(result.exception)


@pytest.mark.parametrize(
    ("options", "message"), [({"timeout": -1}, "--timeout is -1"), ({"layout": "flat"}, "Unknown layout 'flat'")]
)
def test_a_bad_value_is_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(onnxproof.OnnxproofError, match=message):
        onnxproof.export(tmp_path, tmp_path / "out", **options)


def test_a_keyword_of_another_function_is_a_type_error(tmp_path):
    with pytest.raises(TypeError, match=r"verify\(\) got an unexpected keyword argument 'opset'"):
        onnxproof.verify(tmp_path, tmp_path, opset=18)


@pytest.mark.parametrize("name", [name for name in onnxproof.__all__ if name.islower()])
def test_the_docstring_has_every_argument_and_an_example(name):
    function = getattr(onnxproof, name)
    text = inspect.getdoc(function)
    assert [each for each in inspect.signature(function).parameters if f"\n    {each}: " not in text] == []
    assert ">>> " in text
