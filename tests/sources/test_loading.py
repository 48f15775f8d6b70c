import codecs
import json

import pytest
import transformers as tf
from support.tiny_models import BERT, randomised, tiny_model

import onnxproof
from onnxproof.core.options import LoadOptions
from onnxproof.core.text import silent
from onnxproof.sources.hf.loading import load_checkpoint
from onnxproof.sources.opening import obtain


def described(folder, task=None):
    options = LoadOptions(task=task)
    return load_checkpoint(obtain(folder, options, silent), options, folder).describe()


def test_a_head_that_would_be_random_is_refused_by_name(tmp_path):
    tiny_model("feature-extraction").save_pretrained(tmp_path / "bert")

    with pytest.raises(onnxproof.OnnxproofError, match=r"would be random: classifier.bias, classifier.weight\."):
        described(tmp_path / "bert", "text-classification")


def test_a_missing_weight_that_no_output_needs_is_no_obstacle(tmp_path):
    tiny_model("fill-mask").save_pretrained(tmp_path / "bert")

    assert described(tmp_path / "bert", "feature-extraction").unloaded == ("pooler.dense.bias", "pooler.dense.weight")


def test_a_weight_of_another_shape_than_the_config_says_is_refused(tmp_path):
    model = tiny_model("text-classification")
    model.config.num_labels = 7
    model.save_pretrained(tmp_path / "bert")

    with pytest.raises(onnxproof.OnnxproofError, match=r"classifier\.weight"):
        described(tmp_path / "bert")


def test_a_task_that_the_architecture_lacks_lists_those_it_has(tmp_path):
    tiny_model("image-classification").save_pretrained(tmp_path / "resnet")

    with pytest.raises(onnxproof.OnnxproofError, match=r"no resnet model .* image-classification"):
        described(tmp_path / "resnet", "text-classification")


def test_robertas_limit_allows_for_its_offset_positions(tmp_path):
    tiny_model("token-classification").save_pretrained(tmp_path / "roberta")

    assert described(tmp_path / "roberta").signature.axes["sequence_length"].maximum == 94


def test_a_folder_gets_its_side_files_as_they_are_and_a_tokenizer_json(tmp_path):
    folder = tmp_path / "a modèl"
    randomised(tf.BertForSequenceClassification, tf.BertConfig(**BERT)).save_pretrained(folder, max_shard_size="30KB")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "night", "train", "a"]
    (folder / "vocab.txt").write_text("\r\n".join(words))
    (folder / "tokenizer_config.json").write_text('{"do_lower_case":   true}')
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + (folder / "config.json").read_bytes())
    (folder / "notes.csv").write_text("stray")

    report = onnxproof.export(folder, tmp_path / "out")

    names = ["config.json", "model.onnx", "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
    assert [file.path for file in report.files] == names
    assert (tmp_path / "out/tokenizer_config.json").read_text() == '{"do_lower_case":   true}'
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "bert"
    assert json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["vocab"]["train"] == 7
    assert {"real_sample", "real_text_pairs"} <= {case.name for case in report.cases if case.status == "agreed"}
