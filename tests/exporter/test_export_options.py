import json

import onnx
import pytest
import torch
import transformers as tf
from support.graphs import interface
from support.tiny_models import BERT, LLAMA, randomised, tiny_model

import onnxproof


@pytest.mark.parametrize("opset", [14, 17, 23])
def test_the_opset_is_the_one_asked_for(opset, tmp_path):
    assert onnxproof.export(tiny_model("question-answering"), tmp_path, opset=opset)

    model = onnx.load(tmp_path / "model.onnx")
    assert [entry.version for entry in model.opset_import if not entry.domain] == [opset]
    onnx.checker.check_model(model)


def test_fixed_axes_take_the_shapes_given_and_stay_fixed_for_verify(tmp_path):
    model, shapes = tiny_model("text-classification"), {"batch_size": 1, "sequence_length": 9}
    assert onnxproof.export(model, tmp_path, dynamic_axes=False, shapes=shapes)

    assert interface(tmp_path / "model.onnx")[0]["input_ids"] == [1, 9]
    again = onnxproof.verify(model, tmp_path)
    assert again
    assert "sequence_length other than 9" in [each.what for each in again.untested]


def test_a_traced_size_of_one_stays_dynamic(tmp_path):
    assert onnxproof.export(tiny_model("image-classification"), tmp_path, shapes={"batch_size": 1, "height": 40})
    assert interface(tmp_path / "model.onnx")[0]["pixel_values"] == ["batch_size", 3, "height", "width"]


def test_external_data_has_optimums_name_and_is_declared_for_transformers_js(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_ONNX_EXTERNAL_DATA", "1")
    report = onnxproof.export(tiny_model("feature-extraction"), tmp_path, layout="hub")

    assert [file.path for file in report.files] == ["config.json", "onnx/model.onnx", "onnx/model.onnx_data"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["transformers.js_config"] == {"use_external_data_format": {"model.onnx": 1}}
    assert b"site-packages" not in (tmp_path / "onnx/model.onnx").read_bytes()


class BranchesOnLength(tf.BertForSequenceClassification):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, **options):
        result = super().forward(input_ids, attention_mask, token_type_ids, **options)
        if input_ids.shape[1] > 150 and input_ids.shape[1] < 160:
            result.logits = result.logits * 2
        return result


@pytest.mark.slow
def test_a_branch_frozen_while_tracing_is_found_though_the_config_does_not_name_it(tmp_path):
    model = randomised(BranchesOnLength, tf.BertConfig(**BERT | {"max_position_embeddings": 400}))

    report = onnxproof.export(model, tmp_path / "out")

    assert any("traced at sequence_length=15" in note for note in report.notes)


class LeavesPyTorch(tf.BertModel):
    def forward(self, input_ids=None, **options):
        return super().forward(input_ids + int(input_ids.numpy().min() < 0), **options)


def test_code_that_cannot_be_captured_is_named(tmp_path):
    with pytest.raises(
        onnxproof.OnnxproofError, match=r"cannot be exported: at test_export_options.py, line"
    ) as caught:
        onnxproof.export(randomised(LeavesPyTorch, tf.BertConfig(**BERT)), tmp_path / "out")

    assert caught.value.report is None
    assert list(tmp_path.iterdir()) == []


def test_a_classifier_on_a_decoder_needs_a_padding_id(tmp_path):
    model = randomised(tf.LlamaForSequenceClassification, tf.LlamaConfig(**LLAMA | {"pad_token_id": None}))

    with pytest.raises(onnxproof.OnnxproofError, match="--pad_token_id"):
        onnxproof.export(model, tmp_path)
    assert "padded_left" in [case.name for case in onnxproof.export(model, tmp_path, pad_token_id=5).cases]
    assert model.config.pad_token_id is None


def test_a_model_in_half_precision_is_exported_in_float32(tmp_path):
    assert onnxproof.export(tiny_model("image-classification").to(torch.bfloat16), tmp_path)
    assert onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
