"""transformers folders with only tf_model.h5.

support/tf_h5 has two that transformers 4.57 saved, with random weights, and what TensorFlow computed from them.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest

import onnxproof
from onnxproof.core.case import Case
from onnxproof.core.errors import MissingExtraError, OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.core.text import silent
from onnxproof.sources import load
from onnxproof.sources.hf.loading import load_checkpoint
from onnxproof.sources.opening import obtain

SAVED = Path(__file__).parent.parent / "support" / "tf_h5"
BODY = "bert/tf_bert_for_sequence_classification/bert"


@pytest.fixture
def bert(tmp_path):
    return shutil.copytree(SAVED / "bert", tmp_path / "bert")


def by_tensorflow(name):
    inputs = dict(np.load(SAVED / f"{name}_by_tensorflow.npz"))
    return inputs, inputs.pop("want")


def loaded(folder, task=None):
    options = LoadOptions(task=task)
    original = load_checkpoint(obtain(folder, options, silent), options, folder)
    original.describe()
    return original


def assert_computes_as_tensorflow(folder):
    inputs, logits = by_tensorflow(folder.name)
    np.testing.assert_allclose(next(loaded(folder).run(Case("saved", inputs)))["logits"], logits, atol=2e-6)


def test_the_export_computes_what_tensorflow_did_and_names_its_reference(bert, tmp_path):
    report = onnxproof.export(bert, tmp_path / "onnx")
    assert report.verdict == "pass"
    assert "converted from tf_model.h5" in report.model_dump_json()
    assert any("TensorFlow itself was not run" in note for note in report.notes)
    inputs, logits = by_tensorflow("bert")
    ids = inputs["input_ids"]
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    np.testing.assert_allclose(session.run(None, feed)[0], logits, atol=2e-6)


def test_convolutions_and_batch_norms_are_read():
    assert_computes_as_tensorflow(SAVED / "resnet")


def test_shards_are_read(bert):
    weights = {}
    with h5py.File(bert / "tf_model.h5") as file:
        file.visititems(lambda name, item: weights.update({name: item[()]} if isinstance(item, h5py.Dataset) else {}))
    (bert / "tf_model.h5").unlink()
    weight_map = {name: f"tf_model-0000{index % 2 + 1}-of-00002.h5" for index, name in enumerate(weights)}
    for name, shard in weight_map.items():
        with h5py.File(bert / shard, "a") as file:
            file[name.split("/", 2)[2]] = weights[name]
    (bert / "tf_model.h5.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_computes_as_tensorflow(bert)


def test_a_head_of_another_task_may_be_left_over(bert):
    assert type(loaded(bert, "feature-extraction").model).__name__ == "BertModel"


@pytest.mark.parametrize("task", [None, "feature-extraction"])
def test_a_weight_with_no_place_is_named(bert, task):
    with h5py.File(bert / "tf_model.h5", "a") as file:
        file[f"{BODY}/encoder/layer_._1/output/dense/kernel:0"] = np.ones((8, 8), np.float32)
    with pytest.raises(OnnxproofError, match=r"no place: .*encoder\.layer\.1\.output\.dense\.weight"):
        loaded(bert, task)


def test_a_missing_weight_is_named(bert):
    with h5py.File(bert / "tf_model.h5", "a") as file:
        del file[f"{BODY}/encoder/layer_._0/output/dense/kernel:0"]
    with pytest.raises(OnnxproofError, match=r"would be random: bert\.encoder\.layer\.0\.output\.dense\.weight"):
        loaded(bert)


def test_two_values_for_one_weight_are_refused(bert):
    with h5py.File(bert / "tf_model.h5", "a") as file:
        file[f"other_{BODY}/pooler/dense/bias:0"] = np.ones(8, np.float32)
    with pytest.raises(OnnxproofError, match=r"two different weights .* bert\.pooler\.dense\.bias"):
        loaded(bert)


def test_a_truncated_file_is_named(bert):
    path = bert / "tf_model.h5"
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(OnnxproofError, match=r"tf_model\.h5 is damaged"):
        loaded(bert)


def test_without_h5py_the_extra_is_named(bert, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "find_spec", lambda package: package != "h5py")
    with pytest.raises(MissingExtraError, match=r"onnxproof\[h5py\]"):
        onnxproof.export(bert, tmp_path / "onnx")
