"""Reading folders of cases: ours of format version 1, ONNX's own, and damaged ones."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replay.replaying import VERSION_1, manifest_of, replay
from support.command_line import run_onnxproof
from support.graph_edits import edited, rewrite_output
from support.onnx_graphs import save_graph

from onnxproof import OnnxproofError, Report
from onnxproof.core.report import MANIFEST_NAME
from onnxproof.saved_cases.manifest import read_manifest


@pytest.fixture
def cases(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy") / "cases"


def test_version_1_replays_where_no_framework_can_be_imported(cases, tmp_path):
    for name in ("torch", "transformers"):
        # The file shows an import even where its failure is caught, or is in a child process.
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\nraise ImportError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    passed = run_onnxproof("replay", cases, "--report", tmp_path / "report.json", env=environment)
    assert (passed.returncode, passed.stdout.splitlines()[-1][:4]) == (0, "PASS"), passed.stderr
    assert len(Report.load(tmp_path / "report.json").cases) == len(manifest_of(cases)["cases"])
    with edited(cases.parent / "model.onnx") as model:
        rewrite_output(model, "y", "more = Constant<value_float = 1.0001>()\nwrong = Mul(right, more)")
    assert run_onnxproof("replay", cases, cases.parent, env=environment).returncode == 1
    refused = run_onnxproof("replay", cases.parent, env=environment)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert f"Replay each folder inside it: {cases}" in refused.stderr
    assert not (tmp_path / "imported").exists()


def test_the_graph_may_have_moved_in_with_the_cases(cases):
    (cases.parent / "model.onnx").rename(cases / "renamed.onnx")
    report = replay(cases, runtimes=["reference"])
    assert report
    assert {each.runtime for case in report.cases for each in case.measurements} == {"reference"}


def in_manifest(**changes):
    return lambda cases: (cases / MANIFEST_NAME).write_text(json.dumps(manifest_of(cases) | changes))


def emptied(cases):
    shutil.rmtree(cases)
    cases.mkdir()


def without_limits(cases):
    in_manifest(cases=[case | {"limits": {}} for case in manifest_of(cases)["cases"]])(cases)


OUTPUT = "test_data_set_0/output_0.pb"
DAMAGE = {
    "format version 2.*Upgrade": in_manifest(format_version=2),
    "lists no cases": in_manifest(cases=[]),
    "lacks a limit": without_limits,
    "least_limits.y": in_manifest(least_limits={"y": float("nan")}),
    "is damaged .files": in_manifest(files={"../model.onnx": ""}),
    "not valid JSON": lambda cases: (cases / MANIFEST_NAME).write_text('{"format_version": 1, '),
    f"{MANIFEST_NAME} is missing": lambda cases: (cases / MANIFEST_NAME).unlink(),
    "output_0.pb is missing": lambda cases: (cases / OUTPUT).unlink(),
    "output_0.pb is not as it was saved": lambda cases: shutil.copy(
        cases / "test_data_set_0/input_0.pb", cases / OUTPUT
    ),
    "output_0.pb' is cut short": lambda cases: (cases / OUTPUT).write_bytes((cases / OUTPUT).read_bytes()[:20]),
    "graph for .* is not there": lambda cases: (cases.parent / "model.onnx").unlink(),
    "holds no cases": emptied,
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_not_judged(cases, message):
    DAMAGE[message](cases)
    with pytest.raises(OnnxproofError, match=message) as raised:
        replay(cases)
    assert str(cases) in str(raised.value)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a0/.", max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_changed_manifest_is_refused_or_still_holds_every_output_to_a_limit(tmp_path_factory, data):
    content = place = manifest_of(VERSION_1 / "cases")
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 3))):
            break
        place = place[key]
    if data.draw(st.booleans()):
        del place[key]
    else:
        place[key] = data.draw(JSON)
    folder = tmp_path_factory.mktemp("manifest")
    (folder / MANIFEST_NAME).write_text(json.dumps(content))
    try:
        manifest = read_manifest(folder)
    except OnnxproofError as error:
        refusal = str(error)
    else:
        accepted = [case for case in manifest.cases if case.rejection is None]
        assert accepted
        assert all(case.outputs[0]["y"] in manifest.files and min(case.limits["y"]) >= 0 for case in accepted)
        return
    assert refusal.startswith(str(folder / MANIFEST_NAME))
    assert "\n" not in refusal


@pytest.fixture
def plain(tmp_path):
    """The tensors have no names, and the graph's outputs are 0.05% above the saved ones."""
    text = "g (float[3] a, float[3] b) => (float[3] y, int64[1] n) { d = Sub(a, b)\ny = Mul(d, gain)\nn = Shape(a) }"
    save_graph(tmp_path / "model.onnx", text, {"gain": 1.0005})
    for number in (0, 1, 10):
        a, b = np.random.default_rng(number).normal(size=(2, 3)).astype(np.float32)
        folder = tmp_path / f"test_data_set_{number}"
        folder.mkdir()
        for name, array in {"input_0": a, "input_1": b, "output_0": a - b, "output_1": np.array([3])}.items():
            onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"{name}.pb")
    return tmp_path


def test_plain_test_data_has_onnxs_tolerances_or_its_own(plain):
    report = replay(plain)
    assert report
    assert [case.name for case in report.cases][:3] == ["test_data_set_0", "test_data_set_1", "test_data_set_10"]
    (plain / "data.json").write_text('{"model_name": "g", "rtol": 1e-4}')
    assert [(each.kind, each.output) for each in replay(plain).findings] == [("tolerance", "y")]
    assert replay(plain, atol=0.1)
    (plain / "data.json").write_text('{"rtol": "loose"}')
    with pytest.raises(OnnxproofError, match="gives rtol as 'loose'"):
        replay(plain)


@pytest.mark.parametrize("name", ["input_0", "input_1", "output_0", "output_1"])
def test_plain_test_data_that_lacks_a_file_is_not_judged(plain, name):
    (plain / "test_data_set_1" / f"{name}.pb").unlink()
    with pytest.raises(OnnxproofError, match=f"{name}.pb is missing"):
        replay(plain)


def test_a_graph_that_lacks_an_output_of_plain_test_data_fails(plain):
    with edited(plain / "model.onnx") as model:
        del model.graph.output[1]
    assert replay(plain).findings[0].kind == "output_count"
