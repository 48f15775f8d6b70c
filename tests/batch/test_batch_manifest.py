import json
import re
import unicodedata
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from batch.batch_zoo import jobs_of, write_manifest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.command_line import run_onnxproof

from onnxproof.batch.manifest import options_of, read_manifest
from onnxproof.cli.main import COMMANDS
from onnxproof.core.errors import OnnxproofError, SeveralMistakesError
from onnxproof.core.options import Keyword

TOKEN = "hf_" + "s3cret" * 6
LIST = """# the zoo
team/bert

  "my models/one #2"  # quoted
my models/zwölf # plain
\u201ccurly\u201d
team/bert
spreadsheet;;
"""
quick = settings(max_examples=60, deadline=None, database=None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_list_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "zoo.txt").write_bytes(LIST.replace("\n", newline).encode(encoding))
    jobs = jobs_of(tmp_path / "zoo.txt")
    assert [(job.name, *job.sources) for job in jobs] == [
        ("team--bert", "team/bert"),
        ("my-models--one-2", "my models/one #2"),
        ("my-models--zwölf", "my models/zwölf"),
        ("curly", "curly"),
        ("spreadsheet", "spreadsheet"),
    ]
    assert {job.base for job in jobs} == {tmp_path}


def test_a_path_that_exists_is_taken_as_it_is_and_may_come_from_windows(tmp_path):
    (tmp_path / "runs" / "a,b #1").mkdir(parents=True)
    (tmp_path / "runs" / "c").mkdir()
    jobs = jobs_of(write_manifest(tmp_path, "runs/a,b #1\nruns\\c\n", name="zoo.txt"))
    assert [job.sources for job in jobs] == [("runs/a,b #1",), ("runs/c",)]


def test_a_decomposed_accent_stays_in_the_name(tmp_path):
    (job,) = jobs_of(write_manifest(tmp_path, "zwo\u0308lf", name="zoo.txt"))
    assert (job.name, job.sources) == ("zw\u00f6lf", ("zwo\u0308lf",))


def test_toml_has_defaults_options_and_pairs(tmp_path):
    manifest = write_manifest(
        tmp_path,
        f'[defaults]\nopset = 17\nlibrary = "timm"\nthorough = true\ntimeout = 60\ntoken = "{TOKEN}"\n',
        '[[export]]\nmodel_name_or_path = "a"\nlibrary_name = "transformers"\nthorough = false\n',
        "dynamic_axes = false\ndo_validation = false\nbatch-size = 3\nmemory_gb = 2.5\n",
        '[[verify]]\nname = "pair"\nmodel = "a"\nonnx = "a.onnx"\natol = {logits = 1e-3}\nrtol = 0\n',
        'input_shapes = {x = [1, 4]}\nmap = {y = "logits"}\ninputs = "texts.txt"\n',
    )
    export, verify = jobs_of(manifest)
    assert set(export.flags) == {
        *("--opset=17", "--library-name=transformers", "--no-dynamic-axes", "--no-verify", "--batch_size=3")
    }
    assert set(verify.flags) == {
        *("--library-name=timm", "--thorough", "--atol=logits:0.001", "--rtol=0", "--input-shapes=x:[1,4]"),
        *("--map=y=logits", "--inputs=texts.txt"),
    }
    assert (export.memory_gb, export.timeout, export.token) == (2.5, 60, TOKEN)
    assert (verify.name, verify.sources, verify.paths) == ("pair", ("a", "a.onnx"), ("texts.txt",))
    assert TOKEN not in repr(export)


def test_a_new_flag_of_a_command_is_a_key_at_once(tmp_path):
    class Tasty(TypedDict):
        flavour: Annotated[list[str], Keyword("", spellings=("--taste",), choices=("sweet", "sour"))]

    manifest = write_manifest(tmp_path, '[[export]]\nmodel = "a"\ntaste = ["sweet", "sour"]')
    assert read_manifest(manifest, {"export": Tasty})[0].flags == ("--taste=sweet", "--taste=sour")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('export = ["a", {model = "b", opsett = 1}]', r"entry 2 \(b\): unknown key 'opsett'.*'opset'"),
        ('[[verify]]\nmodel = "a"\nonnx = "b"\nopset = 18', r"\[\[verify\]\] entry 1 \(a\): unknown key 'opset'"),
        ('[[exprot]]\nmodel = "a"', "unknown key 'exprot'.*'export'"),
        ('[defaults]\nopset = "18"', r"\[defaults\]: 'opset' must be a whole number"),
        ("[defaults]\nopset = true", "'opset' must be a whole number"),
        ('[defaults]\nthorough = "yes"', "'thorough' must be true or false"),
        ("[defaults]\ntask = 3", "'task' must be text"),
        ('[defaults]\nlayout = "flat"', "'layout' must be one of optimum, hub"),
        ('export = ["a"]\n[defaults]\natol = "tight"', r"\[defaults\]: 'atol'.*tight"),
        ("[defaults]\ntimeout = nan", "'timeout' must be a number above 0"),
        (f'[defaults]\ntoken = ["{TOKEN}"]', "'token' must be text"),
        ("[defaults]\nverify = true\nno-verify = true", "'verify' and 'no-verify' are the same option"),
        ("[[defaults]]", "single brackets"),
        ("opset = 18", r"under \[defaults\]"),
        ('models = ["a"]', r"Start each with \[\[export\]\]"),
        ('[[verify]]\nmodel = "a"', "has no 'onnx'"),
        ('[[export]]\nmodel = "a"\noutput = "b"', "'output' is for single commands"),
        ('[[export]]\nmodel = "a"\nname = "../up"', "plain folder name"),
        ('[[export]]\nmodel = "a"\nname = "Summary.json"', "plain folder name"),
        ('export = [{model = "a", name = "x"}, {model = "b", name = "X"}]', "entry 2.*also named 'X'"),
        ("export = [3]", "entry 1 is not a table"),
        ('[[export]]\nmodel = "C:\\models"', "line 2.*single quotes"),
        ("[defaults]", "names no model"),
    ],
)
def test_mistakes_in_toml_are_named(tmp_path, text, message):
    with pytest.raises(OnnxproofError, match=rf"zoo\.toml.*{message}") as caught:
        jobs_of(write_manifest(tmp_path, text))
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [("b --opset 18", "has options"), ("b\tc", "columns"), ('"b', "quote"), ("[[export]]", r"\.toml")],
)
def test_mistakes_in_a_list_are_named(tmp_path, line, message):
    with pytest.raises(OnnxproofError, match=rf"zoo\.txt, line 2.*{message}"):
        jobs_of(write_manifest(tmp_path, f"a\n{line}\n", name="zoo.txt"))


def test_every_mistake_is_named_once(tmp_path):
    manifest = write_manifest(
        tmp_path,
        "[defaults]\nopset = 99\n",
        '[[export]]\nmodel = "a"\nsead = 1\nthorough = 1\natol = "tight"\n',
        '[[export]]\nmodel = "b"\ndtype = ["fp16", "fp32"]\nlayout = "hub"\n',
        '[[verify]]\nmodel = "c"\n',
    )
    run = run_onnxproof("batch", manifest, tmp_path / "out")
    expected = ["unknown key 'sead'", "'thorough' must be", "[defaults]: 'opset': --opset is 99", "tight", "no 'onnx'"]
    assert all(phrase in line for phrase, line in zip(expected, run.stderr.splitlines(), strict=True)), run.stderr
    assert run.returncode == 2 and not (tmp_path / "out").exists()


def test_every_bad_line_of_a_list_is_named(tmp_path):
    with pytest.raises(SeveralMistakesError) as caught:
        jobs_of(write_manifest(tmp_path, "a --opset 18\nb\nc\td\n", name="zoo.txt"))
    first, second = caught.value.messages
    assert "line 1 has options" in first
    assert "line 3 has several columns" in second


def test_the_manifest_in_the_manual_is_valid(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8")
    jobs = jobs_of(write_manifest(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]))
    assert [job.command for job in jobs] == ["export", "export", "verify"]


_AWKWARD = st.sampled_from(["..", ".", "/", "\\", "a", "A", "-2", "con", "summary.json", "é" * 70, " ", "hf://"])
_SOURCES = st.lists(_AWKWARD | st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=4), max_size=4)


@seed(1)
@quick
@given(st.lists(_SOURCES.map("".join).filter(str.strip), min_size=1, max_size=6, unique=True))
def test_names_are_unique_and_stay_inside_the_output(tmp_path_factory, sources):
    folder = tmp_path_factory.getbasetemp()
    text = "export = " + json.dumps(sources, ensure_ascii=False).replace("\x7f", "\\u007f")
    names = [job.name for job in jobs_of(write_manifest(folder, text, name="names.toml"))]
    folded = {unicodedata.normalize("NFC", name).casefold() for name in names}
    assert len(folded) == len(names) and folded.isdisjoint({"summary.json", "summary.html", "con"})
    for name in names:
        assert (folder / name).resolve().parent == folder and len(name.encode()) < 255 and name[0] != "."


_KEYS = st.sampled_from(sorted({*options_of(COMMANDS["verify"]), "name", "model", "timeout", "token", "nonsense"}))
_VALUES = st.sampled_from(
    ["1", "-1.5", "inf", "true", '""', '"a"', '"\\u0000"', "[]", "[[1]]", '["a", 1]', "{a = {}}", "{a = 1}", "07:00:00"]
)
_ENTRIES = st.dictionaries(_KEYS, _VALUES, max_size=2).map(
    lambda table: "[[verify]]\n" + "".join(f"{k} = {v}\n" for k, v in ({"model": '"a"', "onnx": '"b"'} | table).items())
)


@seed(2)
@settings(quick, max_examples=200)
@given(_ENTRIES.map(str.encode) | st.binary(max_size=40), st.sampled_from(["any.toml", "any.txt"]))
def test_any_file_gives_jobs_or_a_message_that_names_it(tmp_path_factory, content, name):
    manifest = tmp_path_factory.getbasetemp() / name
    manifest.write_bytes(content)
    try:
        jobs = jobs_of(manifest)
    except OnnxproofError as error:
        assert name in str(error)
    else:
        assert jobs and not any("\0" in word for job in jobs for word in (*job.sources, *job.flags))
