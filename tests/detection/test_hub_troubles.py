"""A Hub that is busy, away or careless, and caches that its own client wrote."""

import threading

import onnx
import pytest
from detection.checkpoint_folders import PLAIN, SENTENCE, SHARDED, fetched, stubs
from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from support.mock_hub import REPO, hub
from support.onnx_graphs import matrices, save_graph

import onnxproof
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection import hub_requests
from onnxproof.runtimes.linked_model import without_links

__all__ = ["hub"]


def download_as_others_do(**options):
    return snapshot_download(REPO, endpoint=constants.ENDPOINT, **options)


@pytest.mark.parametrize("failure", [429, 503, "hang up"])
def test_a_busy_hub_is_asked_again_and_its_newest_commit_is_taken(hub, failure):
    hub.revisions["main"] = PLAIN
    older, said = fetched(REPO), []
    hub.revisions["main"], hub.next_failures = SHARDED, [failure, None, failure]
    assert fetched(REPO, lambda text, *_: said.append(text)).commit != older.commit
    assert hub.pauses == [1, 1]
    assert said[0].startswith("Asking again in 1 s, because the Hub")


@pytest.mark.parametrize(
    ("headers", "pauses", "advice"),
    [({"Retry-After": 7}, [7, 7], "Wait 7 s"), ({"RateLimit": '"api";r=0;t=240'}, [], "Wait 240 s")],
)
def test_a_rate_limit_is_waited_out_if_it_is_short(hub, headers, pauses, advice):
    hub.failure, hub.failure_headers = 429, headers
    with pytest.raises(OnnxproofError, match=f"too many requests.*{advice}, or log in"):
        fetched(REPO)
    assert hub.pauses == pauses


def test_a_silence_is_announced(monkeypatch):
    monkeypatch.setattr(hub_requests, "_PATIENCE_SECONDS", 0.01)
    said, told = [], threading.Event()
    assert hub_requests.asked(lambda: told.wait(30), lambda text: (said.append(text), told.set()))
    assert said[0] == "Waiting for the Hub"


def test_a_partial_snapshot_does_not_become_another_model(hub):
    hub.revisions["main"] = SENTENCE
    folder = download_as_others_do(allow_patterns=["config.json", "model.safetensors"])
    hub.failure = 503
    with pytest.raises(OnnxproofError, match=f"cached copy of {REPO} lacks config_sentence_.*{folder}"):
        fetched(REPO)


def test_a_snapshot_that_lacks_only_other_forms_is_used(hub):
    hub.revisions["main"] = PLAIN | {"tokenizer.json": {}} | stubs("vocab.txt", "pytorch_model.bin", "README.md")
    download_as_others_do(allow_patterns=["*.json", "*.safetensors"])
    hub.failure = 503
    assert fetched(REPO).weights == ("model.safetensors",)


def test_a_copy_that_nothing_vouches_for_is_used_only_away_from_the_hub(hub):
    hub.revisions["main"] = SENTENCE
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(REPO, name)
    hub.failure = 429
    with pytest.raises(OnnxproofError, match=r"may be only a part of the model.*HF_HUB_OFFLINE=1"):
        fetched(REPO)
    hub.stop()
    hub.pauses.clear()
    assert "nothing says whether that copy is complete" in fetched(REPO).evidence[0].reason
    assert hub.pauses == []


@pytest.mark.parametrize(("name", "xet"), [("config.json", False), *(("model.safetensors", each) for each in (0, 1))])
def test_a_damaged_download_is_repeated_and_never_kept(hub, name, xet):
    hub.revisions["main"] = PLAIN
    if xet:
        hub.use_xet()
    hub.to_damage = [name] * 3
    with pytest.raises(OnnxproofError, match=f"{name} of {REPO} arrived damaged twice"):
        fetched(REPO)
    assert (fetched(REPO).folder / name).read_bytes() == (fetched(REPO, cache_dir="other").folder / name).read_bytes()
    assert hub.to_damage == []


def test_a_cached_file_that_has_changed_is_refused_and_left(hub):
    hub.revisions["main"] = PLAIN
    config = fetched(REPO).folder / "config.json"
    config.write_text("{}")
    with pytest.raises(OnnxproofError, match=r"config\.json is damaged or edited.*--force-download"):
        fetched(REPO)
    assert config.read_text() == "{}"
    hf_hub_download(REPO, "config.json", force_download=True)
    assert fetched(REPO).task == "text-classification"


def test_the_tree_completes_the_siblings_and_a_mirror_may_have_none(hub):
    hub.revisions["main"], hub.most_siblings = stubs(*(f"logs/{number}" for number in range(20))) | SENTENCE, 3
    assert len(HfApi().model_info(REPO, revision="main").siblings) == 3
    assert fetched(REPO).library == "sentence_transformers"
    hub.most_siblings, hub.has_trees = None, False
    assert fetched(REPO, cache_dir="other").library == "sentence_transformers"


def test_graphs_with_data_in_the_shared_store_pass_and_a_stale_copy_is_noted(hub, tmp_path):
    text = "layer (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }"
    local = save_graph(tmp_path / "local.onnx", text, matrices(w=(32, 32)))
    onnx.save(onnx.load(local), "split.onnx", save_as_external_data=True, location="any.weights")
    files = {"onnx/model.onnx": "split.onnx", "onnx/any.weights": "any.weights"}
    hub.revisions["main"] = {name: (tmp_path / file).read_bytes() for name, file in files.items()}
    hub.revisions["main"] |= stubs("onnx/model.onnx_data")
    hub.use_xet()

    assert onnxproof.verify(REPO, local, budget=0).verdict == "pass"
    assert hub.downloaded == set(files)
    hub.failure = 503
    report = onnxproof.verify(REPO, REPO, budget=0)
    assert report.verdict == "pass", report.reason
    assert {note.partition(" from")[0] for note in report.notes if "HTTP 503" in note} == {
        "The original is",
        "The graphs are",
    }
    (data,) = tmp_path.glob("cache/models*/snapshots/*/onnx/any.weights")
    with without_links(data.with_name("model.onnx")) as (copy,):
        assert onnx.load(copy).graph.initializer[0].raw_data == data.read_bytes()
    assert data.resolve().parent.parent == tmp_path / "cache/blobs"
