"""Keras files and SavedModels, through tf2onnx and against TensorFlow, which only child processes import."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support.command_line import run_onnxproof

import onnxproof
from onnxproof.core.errors import MissingExtraError, OnnxproofError
from onnxproof.core.graph_names import DYNAMIC_AXES_KEY
from onnxproof.sources import load

BUILDER = Path(__file__).parent.parent / "support" / "tensorflow_models.py"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    subprocess.run([sys.executable, "-P", BUILDER, folder], env=os.environ | {"KERAS_HOME": os.devnull}, check=True)
    return folder


def interface(folder):
    graph = onnx.load(folder / "model.onnx").graph
    return {
        value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def sizes_tried(report, name, index):
    return {case.shapes[name][index] for case in report.cases if case.status == "agreed"}


def test_a_keras_file_exports_quietly_with_readable_names(models, tmp_path):
    (home := tmp_path / "home").mkdir()
    result = run_onnxproof("export", models / "attention.keras", tmp_path / "onnx", env=os.environ | {"HOME": home})
    assert result.returncode == 0, result.stderr
    assert "oneDNN" not in result.stderr and "WARNING" not in result.stderr
    assert not list(home.iterdir())
    assert interface(tmp_path / "onnx") == {
        "extra": ["batch_size", 3],
        "ids": ["batch_size", "sequence_length"],
        "states": ["batch_size", "sequence_length", 16],
        "logits": ["batch_size", 4],
    }
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "onnx" / "model.onnx").metadata_props}
    assert json.loads(metadata[DYNAMIC_AXES_KEY]) == ["batch_size", "sequence_length"]
    cases = json.loads((tmp_path / "onnx" / "onnxproof.json").read_text())["cases"]
    assert "token_ids_0_to_36" in {case["name"] for case in cases}


def test_a_folder_with_an_h5_of_keras_3_keeps_its_image_size_free(models, tmp_path):
    report = onnxproof.export(models / "convolutions", tmp_path / "onnx")
    assert interface(tmp_path / "onnx") == {
        "images": ["batch_size", "height", "width", 3],
        "scores": ["batch_size", 5],
        "features": ["batch_size", "features_axis_1", "features_axis_2", 8],
    }
    assert min(sizes_tried(report, "images", 1)) == 7


def test_a_saved_model_is_tried_up_to_the_end_of_its_positions(models, tmp_path):
    report = onnxproof.export(models / "positioned", tmp_path / "onnx")
    assert max(sizes_tried(report, "input_ids", 1)) == 20
    assert "padded_right" in {case.name for case in report.cases}
    assert interface(tmp_path / "onnx")["attention_mask"] == ["batch_size", "sequence_length"]


def test_a_frozen_saved_model_has_its_noise_measured(models, tmp_path):
    report = onnxproof.export(models / "frozen", tmp_path / "onnx")
    assert interface(tmp_path / "onnx") == {"ids": ["batch_size", 12], "states": ["batch_size", 12, 64]}
    assert report.cases[0].measurements[0].noise > 1e-6


def test_tf2onnx_s_own_lstm_agrees_with_an_h5_of_keras_2(models):
    assert onnxproof.verify(models / "recurrent.h5", models / "recurrent_by_tf2onnx.onnx").verdict == "pass"


def test_a_loaded_model_passes_unchanged_and_small_faults_fail(models):
    assert json.loads((models / "loaded.json").read_text()) == {
        "export": "pass",
        "unchanged": True,
        "epsilon": "fail",
        "gelu": "fail",
        "weight": "fail",
    }


def test_an_operator_that_cannot_be_converted_is_named(models, tmp_path):
    with pytest.raises(OnnxproofError, match="cannot convert: Lgamma") as caught:
        onnxproof.export(models / "unconvertible", tmp_path / "onnx", verify=False)
    assert caught.value.report is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["lambda.keras", "lambda_2.h5", "lambda_3.h5", "writing"])
def test_a_model_s_own_code_needs_trust(models, tmp_path, name):
    with pytest.raises(OnnxproofError, match=r"(Lambda layer double|operator WriteFile).*--trust-remote-code"):
        onnxproof.export(models / name, tmp_path / "onnx")


def test_a_trusted_lambda_is_exported(models, tmp_path):
    assert onnxproof.export(models / "lambda_2.h5", tmp_path / "onnx", trust_remote_code=True).verdict == "pass"


def test_weights_alone_are_refused(models, tmp_path):
    with pytest.raises(OnnxproofError, match=r"weights_only\.h5 has weights but no architecture"):
        onnxproof.export(models / "weights_only.h5", tmp_path / "onnx")


def test_without_tensorflow_the_extra_is_named(models, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "find_spec", lambda package: None)
    with pytest.raises(MissingExtraError, match=r"onnxproof\[tensorflow\]"):
        onnxproof.export(models / "positioned", tmp_path / "onnx")
