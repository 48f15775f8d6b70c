import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from support.graph_edits import edited
from support.library_models import edit_weights, opened, saved_bert, statuses
from support.quantisers import dynamic

import onnxproof
from onnxproof import OnnxproofError, TasksManager
from onnxproof.cases.fit import fit_sample
from onnxproof.core.case import RawBatch

TEXTS = ["a short one", "and a rather longer text, to pad the other"]
OUTPUTS = ["last_hidden_state", "token_embeddings", "sentence_embedding"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """With every setting that changes what encode() gives."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    network = modules.Transformer(str(saved_bert(tmp_path_factory.mktemp("bert"))), max_seq_length=40)
    stages = [network, modules.Pooling(32, "mean", include_prompt=False), modules.Dense(32, 12), modules.Normalize()]
    settings = {"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 8}
    return SentenceTransformer(modules=stages, device="cpu", local_files_only=True, **settings)


@pytest.fixture(scope="module")
def saved(embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    embedder.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def report(embedder, tmp_path_factory):
    return onnxproof.export(embedder, tmp_path_factory.mktemp("export") / "onnx")


def run_graph(report, features):
    from onnxproof.runtimes.providers import imported_onnxruntime

    session = imported_onnxruntime().InferenceSession(f"{report.folder}/model.onnx")
    feed = {port.name: features[port.name].numpy() for port in session.get_inputs()}
    return list(feed), dict(zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True))


def only(report, outputs, path, ours=False):
    import onnx

    graph = onnx.load(f"{report.folder}/model.onnx")
    for port in [port for port in graph.graph.output if port.name not in outputs]:
        graph.graph.output.remove(port)
    if not ours:
        graph.producer_name = "another"
        del graph.metadata_props[:]
    onnx.save(graph, path)
    return path


def test_the_graph_gives_what_encode_gives(embedder, report):
    inputs, outputs = run_graph(report, embedder.preprocess(TEXTS, prompt="q: "))

    assert (inputs, list(outputs)) == (["input_ids", "attention_mask"], OUTPUTS)
    np.testing.assert_allclose(outputs["sentence_embedding"], embedder.encode(TEXTS), atol=1e-5)
    assert statuses(report)["real_sample"] == "agreed"
    assert all(any(said in note for note in report.notes) for said in ("40 tokens", "'q: '", "first 8 values"))


def test_the_stages_settings_and_the_later_ones_weights_are_delivered(report):
    files = {file.path for file in report.files}

    assert {"modules.json", "1_Pooling/config.json", "2_Dense/config.json", "tokenizer.json"} <= files
    assert [name for name in files if name.endswith(".safetensors")] == ["2_Dense/model.safetensors"]
    assert onnxproof.detect(report.folder).framework == "onnx"


@pytest.mark.parametrize("outputs", [OUTPUTS[:1], OUTPUTS[1:]])
def test_another_exporters_graph_may_give_only_some_outputs(embedder, report, tmp_path, outputs):
    checked = onnxproof.verify(embedder, only(report, outputs, tmp_path / "model.onnx"), budget=0)

    assert checked.verdict == "pass"
    assert {f"the output {name}" for name in OUTPUTS if name not in outputs} <= {each.what for each in checked.untested}


def test_our_own_graph_must_give_all_outputs(embedder, report, tmp_path):
    checked = onnxproof.verify(embedder, only(report, OUTPUTS[:2], tmp_path / "model.onnx", ours=True))

    assert (checked.findings[0].kind, checked.findings[0].output) == ("output_count", "sentence_embedding")


def test_a_quantised_graphs_wrong_scale_is_located_on_real_text(embedder, report, tmp_path):
    path = tmp_path / "model.onnx"
    dynamic(Path(report.folder, "model.onnx"), path)
    with edited(path) as model:
        scale = next(each for each in model.graph.initializer if re.search(r"0.intermediate.*_scale$", each.name))
        scale.CopyFrom(numpy_helper.from_array(3 * numpy_helper.to_array(scale), scale.name))
    result = onnxproof.verify(embedder, path, max_error=0.03, budget=0)
    assert result.findings[0].module.endswith("layer.0.intermediate.dense")


def test_real_text_goes_through_encode_itself(embedder, saved, tmp_path, monkeypatch):
    original = opened(saved, tmp_path)
    case = fit_sample(original.describe().signature, "real", original.preprocess(RawBatch("real", tuple(TEXTS))), 0)
    seen, encode = [], original.stages.encode
    monkeypatch.setattr(original.stages, "encode", lambda texts, **more: seen.append(texts) or encode(texts, **more))

    (result,), (precise,) = original.run(case), original.run_precisely(case)

    assert seen == [TEXTS, TEXTS]
    assert precise["sentence_embedding"].dtype == np.float64
    np.testing.assert_allclose(result["sentence_embedding"], embedder.encode(TEXTS), atol=1e-6)


def test_a_cross_encoder_keeps_its_head_and_names_its_activation(tmp_path):
    folder = saved_bert(tmp_path / "ranker", "BertForSequenceClassification", num_labels=1)
    ranker = TasksManager.get_model_from_task("auto", folder, library_name="sentence_transformers")
    pairs = [tuple(TEXTS), ("why", "because")]

    report = onnxproof.export(ranker, tmp_path / "out")

    inputs, outputs = run_graph(report, ranker.preprocess(pairs))
    assert "token_type_ids" in inputs
    np.testing.assert_allclose(1 / (1 + np.exp(-outputs["logits"][:, 0])), ranker.predict(pairs), atol=1e-5)
    assert statuses(report)["real_text_pairs"] == "agreed"
    assert any("applies Sigmoid" in note for note in report.notes)


def test_missing_weights_are_refused_by_name(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "damaged")
    edit_weights(folder / "model.safetensors", drop=["0.intermediate.dense.weight", "pooler.dense.weight"])

    with pytest.raises(OnnxproofError, match=r"would be random: \S+intermediate\.dense\.weight\. "):
        opened(folder, tmp_path)


def test_another_kind_of_model_is_not_converted_silently(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "sparse")
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"model_type": "SparseEncoder"}))

    with pytest.raises(OnnxproofError, match=r"is a SparseEncoder.*--library-name transformers"):
        opened(folder, tmp_path)


def test_a_missing_package_is_not_replaced_by_transformers(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxproof.sources.load.find_spec", lambda name: name != "sentence_transformers")

    with pytest.raises(OnnxproofError, match=r"pip install 'onnxproof\[sentence-transformers\]'"):
        onnxproof.export(saved, tmp_path / "out")


def test_the_weights_file_that_is_named_is_the_one_that_is_loaded(saved, tmp_path):
    import torch
    from safetensors.torch import load_file

    folder = shutil.copytree(saved, tmp_path / "both")
    doubled = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    torch.save(doubled, folder / "pytorch_model.bin")

    network = opened(folder / "pytorch_model.bin", tmp_path).module[0].auto_model

    assert torch.equal(network.embeddings.word_embeddings.weight, doubled["embeddings.word_embeddings.weight"])
