"""`--layout genai`, and `--runtime genai`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from runtimes.foreign_graphs import fused_llama, write_fused
from support.graph_edits import edited
from support.tiny_models import LLAMA, randomised, tiny_model

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.core.signature import Axis, Decoding, Input, Signature
from onnxproof.runtimes import registry
from onnxproof.runtimes.genai_runtime import GenaiModel
from onnxproof.side_files.comparison import Comparison
from onnxproof.side_files.folder import SideFolder
from onnxproof.side_files.genai import GENAI
from onnxproof.side_files.table import compare_folder
from onnxproof.targets.discovery import find_bundle
from onnxproof.targets.side_files import client_files

SIZES = LLAMA | {"head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
BOTH = ["onnxruntime", "genai"]
UNEVEN = "prompts of unequal length in one batch of onnxruntime-genai"


@pytest.fixture(scope="module")
def llama():
    model = randomised(tf.LlamaForCausalLM, tf.LlamaConfig(**SIZES))
    model.generation_config.update(eos_token_id=[2, 7], do_sample=True, temperature=0.5)
    return model


@pytest.fixture(scope="module")
def exported(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("genai") / "out"
    return folder, onnxproof.export(llama, folder, layout="genai", runtime=BOTH, budget=1e-6)


def config_of(folder):
    return json.loads((folder / "genai_config.json").read_text())


def changed(folder, copy, place, value):
    config = section = config_of(shutil.copytree(folder, copy))
    *sections, key = place.split("/")
    for name in sections:
        section = section[name]
    section[key] = value
    (copy / "genai_config.json").write_text(json.dumps(config))
    return copy


def side_findings(original, copy):
    folders = (SideFolder(client_files(each), copy.parent) for each in (original, copy))
    tokens, decoding = Input("input_ids", "int64", "tokens", (1, "length")), Decoding("input_ids", True, False)
    decoder = Signature("text-generation", (tokens,), (), {"length": Axis("length", 16, maximum=128)}, decoding)
    comparison = Comparison(next(folders).without("genai_config.json"), next(folders), decoder)
    compare_folder(comparison, [GENAI])
    return comparison.outcome.findings


def verify(model, folder, **options):
    return onnxproof.verify(model, folder, **{"budget": 0, "diagnose": False} | options)


def test_the_folder_passes_on_both_runtimes_with_what_genai_cannot_take_listed(exported):
    folder, report = exported

    assert report.verdict == "pass", report.reason
    assert report.checks[0].export.fusion.fused_attention == 2
    batch = next(case for case in report.cases if case.name == "decode_padded_right")
    assert {each.runtime for each in batch.measurements} == set(BOTH)
    assert "it takes no cache from outside" in {each.why for each in report.untested}
    assert not any("above 128" in each.what or each.what == UNEVEN for each in report.untested)
    config = config_of(folder)
    assert config["model"]["eos_token_id"] == [2, 7]
    assert (
        config["search"].items() >= {"past_present_share_buffer": True, "temperature": 0.5, "max_length": 128}.items()
    )


def test_a_reply_after_padding_has_the_logits_of_the_row_alone(llama, exported):
    prompts, replies = np.array([[5, 6, 8, 9], [11, 12, 0, 0]]), np.array([[20, 21], [30, 31]])
    logits = np.concatenate(list(GenaiModel(exported[0] / "model.onnx").generating(prompts, replies)), axis=1)

    with torch.no_grad():
        np.testing.assert_allclose(logits[1], llama(torch.tensor([[11, 12, 30, 31]])).logits[0, 1:], atol=1e-4)


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ("model/eos_token_id", 2, "eos_token_id"),
        ("model/vocab_size", 98, "vocab_size 98 where the graph has 99"),
        ("model/context_length", 64, "no room for its max_length"),
        ("model/context_length", 256, "the original takes 128"),
        ("model/decoder/filename", "model_q4.onnx", "not in the folder"),
        ("model/decoder/head_size", 8, "head_size 8"),
        ("model/decoder/num_hidden_layers", 1, "num_hidden_layers 1"),
        ("model/decoder/outputs/present_key_names", "present.%d.value", "present_key_names"),
        ("model/decoder", [], "cannot be used"),
    ],
)
def test_a_wrong_config_is_a_finding(exported, tmp_path, place, value, words):
    (finding,) = side_findings(exported[0], changed(exported[0], tmp_path / "copy", place, value))

    assert (finding.kind, finding.file) == ("side_files", "genai_config.json")
    assert words in finding.message


def test_verify_fails_a_wrong_config_without_the_runtime(llama, exported, tmp_path):
    report = verify(llama, changed(exported[0], tmp_path / "copy", "model/decoder/head_size", 8))

    assert (report.verdict, report.findings[0].file) == ("fail", "genai_config.json")


def test_a_fault_that_needs_a_reply_after_padding_shows_only_in_genai(tmp_path, exported):
    model, folder = fused_llama(), changed(exported[0], tmp_path / "copy", "model/decoder/num_key_value_heads", 1)
    config = config_of(folder)
    config["model"]["decoder"]["num_hidden_layers"], config["model"]["eos_token_id"] = 1, 2
    for path in folder.iterdir():
        path.unlink()
    (folder / "genai_config.json").write_text(json.dumps(config))
    write_fused(model, folder / "model.onnx")
    with edited(folder / "model.onnx") as graph:  # every row is taken to be as long as the longest
        last = next(node for node in graph.graph.node if node.output[0] == "last")
        last.input[0], last.output[0] = "lengths", "own_last"
        graph.graph.node.insert(2, type(last)(op_type="ReduceMax", input=["own_last"], output=["longest"]))
        graph.graph.node.insert(3, type(last)(op_type="Max", input=["own_last", "longest"], output=["last"]))
    report = verify(model, folder, runtime=BOTH)

    assert {(each.runtime, each.kind) for each in report.findings} == {("genai", "tolerance")}


@pytest.mark.slow
def test_a_plain_cache_is_not_shared_and_a_window_over_padding_is_stated(tmp_path):
    model = randomised(tf.MistralForCausalLM, tf.MistralConfig(**SIZES | {"head_dim": 12}, sliding_window=6))
    report = onnxproof.export(model, tmp_path / "out", layout="genai", runtime="genai", budget=0)

    assert report.verdict == "pass", report.reason
    assert UNEVEN in {each.what for each in report.untested}
    shared = changed(tmp_path / "out", tmp_path / "copy", "search/past_present_share_buffer", True)
    assert "longer cache" in side_findings(tmp_path / "out", shared)[0].message


def test_a_variant_takes_the_graphs_name_and_keeps_the_shared_buffer(llama, tmp_path):
    report = onnxproof.export(llama, tmp_path / "out", layout="genai", dtype="fp16", runtime="genai", budget=0)

    assert report.verdict == "pass", report.reason
    assert [path.name for path in (tmp_path / "out").glob("*.onnx")] == ["model.onnx"]
    assert config_of(tmp_path / "out")["search"]["past_present_share_buffer"]


def test_verify_takes_the_graph_that_the_config_names(exported, tmp_path):
    folder = changed(exported[0], tmp_path / "copy", "model/decoder/filename", "decoder/phi.onnx")
    (folder / "decoder").mkdir()
    (folder / "model.onnx").rename(folder / "decoder" / "phi.onnx")

    (path,) = find_bundle(folder).paths
    assert path.name == "phi.onnx"
    assert next(GenaiModel(path).appending([np.array([5, 6])])).shape == (1, 99)


def test_what_genai_cannot_run_is_refused(llama, exported, tmp_path, monkeypatch):
    with pytest.raises(OnnxproofError, match="--layout genai is for decoders"):
        onnxproof.export(tiny_model("fill-mask"), tmp_path / "out", layout="genai")
    with pytest.raises(OnnxproofError, match="Add --layout genai"):
        onnxproof.export("no/such-model", tmp_path / "out", runtime="genai")
    with pytest.raises(OnnxproofError, match=r"needs genai_config\.json beside"):
        verify(llama, shutil.copy(exported[0] / "model.onnx", tmp_path), runtime="genai")
    monkeypatch.setattr(registry, "find_spec", lambda name: None)
    with pytest.raises(OnnxproofError, match=r"pip install 'onnxproof\[genai\]'"):
        verify(llama, exported[0], runtime="genai")
    assert not (tmp_path / "out").exists()


def lfm2():
    return tf.Lfm2ForCausalLM, tf.Lfm2Config(**SIZES, layer_types=["conv", "full_attention"], block_multiple_of=8)


def falcon_h1():
    mixer = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
    return tf.FalconH1ForCausalLM, tf.FalconH1Config(**SIZES, **mixer)


@pytest.mark.parametrize("hybrid", [lfm2, pytest.param(falcon_h1, marks=pytest.mark.slow)])
def test_a_hybrid_passes_in_genai_with_its_limit_on_batches_stated(tmp_path, hybrid):
    report = onnxproof.export(randomised(*hybrid()), tmp_path / "out", layout="genai", runtime="genai", budget=0)

    assert report.verdict == "pass", report.reason
    assert UNEVEN in {each.what for each in report.untested}
