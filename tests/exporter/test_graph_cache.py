import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from support.tiny_models import BERT, randomised, tiny_model

import onnxproof
from onnxproof.core.signature import Signature
from onnxproof.exporters.recipe import Recipe, Traced
from onnxproof.exporters.torch.fingerprint import fingerprint
from onnxproof.exporters.torch.graph_cache import GraphCache
from onnxproof.sources.readable_folder import widen

REQUEST = Recipe(Signature("fill-mask", (), ()), opset=18, monolith=False, full_trace=False)


def test_the_next_fine_tune_is_verified_but_not_traced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def route(seed, **options):
        report = onnxproof.export(tiny_model("image-classification", seed), tmp_path / "out", overwrite=True, **options)
        assert len(report.cases) >= 12
        return report.export.route

    assert route(0, cache=False) == "full_trace"
    assert not (tmp_path / "onnxproof").exists()
    assert [route(0), route(1)] == ["full_trace", "cached_graph"]
    (entry,) = (tmp_path / "onnxproof").rglob("*.graph")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [route(2), route(3)] == ["full_trace", "cached_graph"]


def test_the_fingerprint_ignores_weights_and_labels_and_nothing_else():
    def bert(seed=0, **settings):
        return randomised(tf.BertForMaskedLM, tf.BertConfig(**BERT | settings), seed)

    plain, edited, hooked = fingerprint(bert()), bert(), bert()
    edited.bert.encoder.layer[1].output.LayerNorm.eps = 1e-3
    hooked.bert.register_forward_hook(lambda *arguments: None)

    assert fingerprint(bert(1, id2label={0: "no", 1: "yes"})) == plain is not None
    others = [edited, bert(hidden_act="gelu_new"), bert(tie_word_embeddings=False), bert(vocab_size=100)]
    assert len({plain, *map(fingerprint, others)}) == 5
    assert fingerprint(hooked) is None


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = GraphCache(tmp_path, limit=2500)
    for age, name in enumerate("ab"):
        cache.put(name, REQUEST, "model", Traced((bytes(1000),)))
        os.utime(next(tmp_path.glob(f"{name}-*")), (age, age))
    cache.get("a", REQUEST, "model")

    cache.put("c", REQUEST, "model", Traced((bytes(1000),)))

    assert [cache.knows(name) for name in "abc"] == [True, False, True]


def test_concurrent_runs_read_whole_entries(tmp_path):
    cache = GraphCache(tmp_path)

    def put_and_get(value):
        cache.put("a", REQUEST, "model", Traced((bytes([value]) * 100_000,) * 3))
        return b"".join(cache.get("a", REQUEST, "model").graphs)

    with ThreadPoolExecutor(4) as pool:
        assert all(graph == graph[:1] * 300_000 for graph in pool.map(put_and_get, range(24)))


def test_a_cache_that_cannot_be_written_only_misses(tmp_path):
    (tmp_path / "file").touch()
    cache = GraphCache(tmp_path / "file/graphs")

    cache.put("a", REQUEST, "model", Traced((b"graph",)))

    assert cache.get("a", REQUEST, "model") is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_widened_on_disk_are_exactly_those_that_torch_would_make(dtype, tmp_path):
    tensors = {"odd": torch.randn(3, 7).to(dtype), "large": torch.randn(1100, 1000).to(dtype), "ids": torch.arange(5)}
    save_file(tensors, tmp_path / "half", metadata={"format": "pt"})

    widen(tmp_path / "half", tmp_path / "full")

    for name, tensor in load_file(tmp_path / "full").items():
        np.testing.assert_array_equal(tensor, tensors[name].float() if name != "ids" else tensors[name], strict=True)
