"""What `save_cases` writes, and where it refuses to."""

import shutil

import numpy as np
import onnx
import pytest
from replay.replaying import VERSION_1, manifest_of, replay
from support.graph_edits import edited, rename_uses, rewrite_input
from support.graphs import run_graph
from support.onnx_graphs import save_graph

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.saved_cases.manifest import read_tensor, write_tensor
from onnxproof.saved_cases.saver import replacing, require_replaceable


def limits_of(report):
    return {(case.name, each.output): (each.error, each.limit) for case in report.cases for each in case.measurements}


def test_onnx_tools_can_use_the_cases_of_a_graph_with_its_own_order_types_and_names(
    qa_model, qa_report, qa_export, tmp_path
):
    path, cases = qa_export / "model.onnx", tmp_path / "cases"
    with edited(path) as model:
        del model.metadata_props[:]
        rewrite_input(model, "input_ids", "wrong = Cast<to = 7>(input_ids)")
        rename_uses(model.graph, {"input_ids": "a", "token_type_ids": "b"})
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
        for value in model.graph.input:
            value.name = {"input_ids": "a", "token_type_ids": "b"}.get(value.name, value.name)
        model.graph.input.reverse()
        model.graph.output.reverse()
    name_map = {"a": "input_ids", "b": "token_type_ids"}
    report = onnxproof.verify(qa_model, path, budget=0, name_map=name_map, save_cases=cases)
    assert report

    inputs = [onnx.load_tensor(cases / "test_data_set_0" / f"input_{index}.pb") for index in range(3)]
    declared = [(value.name, value.type.tensor_type.elem_type) for value in model.graph.input]
    assert [(tensor.name, tensor.data_type) for tensor in inputs] == declared
    results = run_graph(path, **{tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in inputs})
    for index, (name, result) in enumerate(results.items()):
        saved = onnx.load_tensor(cases / "test_data_set_0" / f"output_{index}.pb")
        assert saved.name == name
        np.testing.assert_allclose(result, onnx.numpy_helper.to_array(saved), atol=1e-4)

    manifest = manifest_of(cases)
    assert str(tmp_path) not in str(manifest)
    assert (manifest["graphs"][0]["first"], manifest["name_map"]) == ("../qa_export/model.onnx", name_map)
    # This graph agreed within the least limit everywhere, and still each case's own noise is there.
    assert any(case["limits"]["end_logits"][-1] > case["limits"]["end_logits"][0] for case in manifest["cases"])
    assert limits_of(replay(cases)) == limits_of(report)
    assert replay(cases, qa_report.folder)


def test_the_users_tolerance_is_saved_and_can_be_overridden(tmp_path):
    text = "shift (float[2, 4] x) => (float[2, 4] y) { y = Add(x, amount) }"
    original, shifted = (save_graph(tmp_path / f"{n}.onnx", text, {"amount": n / 100}) for n in (0, 1))
    cases = shutil.copytree(VERSION_1 / "cases", tmp_path / "cases")
    assert onnxproof.verify(original, shifted, atol=float("inf"), save_cases=cases)
    assert manifest_of(cases)["tolerances"] == {"y": {"atol": "Infinity", "rtol": 0}}
    assert {path.relative_to(cases).as_posix() for path in cases.glob("*/*")} == set(manifest_of(cases)["files"])
    assert replay(cases)
    assert replay(cases, atol=0.005).findings[0].kind == "tolerance"
    with pytest.raises(OnnxproofError, match="not an output"):
        replay(cases, atol={"z": 1})


def test_an_inconclusive_verification_does_not_replay_as_a_pass(tmp_path):
    text = "noisy (float[2, 4] x) => (float[2, 4] y) { y = RandomUniformLike(x) }"
    path = save_graph(tmp_path / "noisy.onnx", text)
    assert onnxproof.verify(path, path, save_cases=tmp_path / "cases").verdict == "inconclusive"
    assert replay(tmp_path / "cases").verdict == "inconclusive"


@pytest.mark.parametrize("stranger", ["notes.txt", "test_data_set_0/input_9.pb", "test_data_set_0/input_0.pb"])
def test_a_folder_with_a_file_of_the_users_is_refused_before_the_model_is_read(tmp_path, stranger):
    cases = shutil.copytree(VERSION_1 / "cases", tmp_path / "cases")
    (cases / stranger).write_text("mine")
    for work, target in ((onnxproof.verify, VERSION_1 / "model.onnx"), (onnxproof.export, tmp_path / "out")):
        with pytest.raises(OnnxproofError, match=f"holds {stranger}"):
            work(tmp_path / "no model", target, save_cases=cases)
    assert (cases / stranger).read_text() == "mine"


@pytest.mark.parametrize(("output", "cases"), [("all/onnx", "all"), ("onnx", "onnx/cases")])
def test_the_cases_may_lie_above_the_export_or_inside_it(tmp_path, output, cases):
    import torch

    onnxproof.export(torch.nn.Linear(3, 2), tmp_path / output, inputs=torch.ones(2, 3), save_cases=tmp_path / cases)
    assert replay(tmp_path / cases).verdict == "pass"


def test_other_places_that_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OnnxproofError, match="is a file"):
        require_replaceable(tmp_path / "file" / "cases")
    with pytest.raises(OnnxproofError, match="--no-verify"):
        onnxproof.export("model", tmp_path / "out", verify=False, save_cases=tmp_path / "cases")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OnnxproofError, match="working folder"):
        require_replaceable(tmp_path)


def test_earlier_cases_stay_if_a_file_appears_while_saving(tmp_path):
    cases = shutil.copytree(VERSION_1 / "cases", tmp_path / "cases" / "network").parent
    with pytest.raises(OnnxproofError, match=r"holds late\.txt"), replacing(cases) as staging:
        shutil.copytree(VERSION_1 / "cases", staging / "other")
        (cases / "late.txt").touch()
    assert list(tmp_path.iterdir()) == [cases]
    assert replay(cases / "network", VERSION_1 / "model.onnx")


def test_a_tensor_too_large_for_protobuf_has_its_data_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxproof.saved_cases.manifest._LARGEST_INLINE", 8)
    array = np.arange(12, dtype=np.float32).reshape(3, 4).T
    write_tensor(tmp_path / "output_0.pb", "y", array)
    assert (tmp_path / "output_0.data").stat().st_size == array.nbytes
    np.testing.assert_array_equal(read_tensor(tmp_path / "output_0.pb"), array, strict=True)
