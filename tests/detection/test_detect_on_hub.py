import errno

import pytest
from detection.checkpoint_folders import (
    CUSTOM,
    PLAIN,
    SENTENCE,
    SHARDED,
    SHARDS,
    as_bytes,
    fetched,
    stubs,
    without,
    write,
)
from huggingface_hub import constants
from support.mock_hub import REPO, commit_of, hub

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.detect import detect_checkpoint
from onnxproof.detection.files import side_files

__all__ = ["hub"]

OTHERS = stubs("pytorch_model.bin", "tf_model.h5", "flax_model.msgpack", "onnx/model.onnx", "README.md", "train.py")


@pytest.fixture(autouse=True)
def a_plain_model(hub):
    hub.revisions["main"] = PLAIN | OTHERS


def test_detection_downloads_no_weights(hub):
    found = detect_checkpoint(REPO, HubOptions())
    assert (found.task, found.weights, found.folder) == ("text-classification", ("model.safetensors",), None)
    assert hub.downloaded == {"config.json"}


@pytest.mark.parametrize("needed", [PLAIN | {"vocab.txt": "a"}, SHARDED, SENTENCE])
def test_only_needed_files_are_fetched_and_only_once(hub, capfd, needed):
    hub.revisions["main"] = needed | OTHERS
    reports = []
    found = fetched(REPO, lambda *report: reports.append(report))
    assert hub.downloaded == set(needed)
    assert all((found.folder / name).read_bytes() == as_bytes(content) for name, content in needed.items())
    size = len(needed[found.weights[0]])
    assert any((f"Downloading {name}", size, size) in reports for name in found.weights)
    assert capfd.readouterr() == ("", "")
    assert not any("torch" in headers["User-Agent"] for _, _, headers in hub.requests)
    hub.requests.clear()
    assert fetched(REPO) == found
    assert len(hub.requests) == 1


def test_code_is_downloaded_only_on_trust_and_refused_before_the_weights(hub):
    hub.revisions["main"] = CUSTOM
    with pytest.raises(OnnxproofError, match="--trust-remote-code"):
        fetched(REPO)
    assert hub.downloaded == {"config.json"}
    assert "kernels.py" in side_files(fetched(REPO, trust_remote_code=True))


def test_a_missing_shard_is_refused_before_the_others_are_downloaded(hub):
    hub.revisions["main"] = without(SHARDED, SHARDS[1])
    with pytest.raises(OnnxproofError, match=f"lacks {SHARDS[1]}"):
        fetched(REPO)
    assert SHARDS[0] not in hub.downloaded


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (REPO, {"revision": "v2", "subfolder": "small"}),
        (f"https://huggingface.co/{REPO}/tree/v2/small", {}),
        (f"https://huggingface.co/{REPO}/resolve/v2/small/{SHARDS[0]}?download=true", {}),
        (f"hf://{REPO}", {"revision": "v2", "subfolder": "small/"}),
        (f"hf://{REPO}@v2/small", {}),
        (f"hf://models/{REPO}@v2/small", {}),
        (f"hf://{REPO}@v2/small/{SHARDS[0]}", {}),
    ],
)
def test_revision_subfolder_and_cache_dir(hub, tmp_path, model, options):
    hub.revisions["v2"] = {f"small/{name}": content for name, content in SHARDED.items()} | stubs("small_old/vocab.txt")
    found = fetched(model, cache_dir="elsewhere", **options)
    assert (found.weights, found.commit) == (SHARDS, commit_of(hub.revisions["v2"]))
    assert found.folder == tmp_path / "elsewhere/models--team--model/snapshots" / found.commit / "small"
    assert sorted(path.name for path in found.folder.iterdir()) == sorted(SHARDED)


def test_a_gated_repository_needs_the_token(hub):
    hub.gate = "made-up"
    with pytest.raises(OnnxproofError, match=r"is gated.*--token"):
        fetched(REPO)
    assert fetched(REPO, token="made-up").folder.is_dir()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("team/other", {}, "not a local path, and was not found on the Hub"),
        (REPO, {"revision": "v9"}, "no branch, tag or commit 'v9'"),
        (REPO, {"subfolder": "onx"}, "no subfolder 'onx'. Did you mean 'onnx'"),
        (f"hf://datasets/{REPO}", {}, "among the Hub's datasets"),
        ("team/a--b", {}, "nor a valid Hub name"),
    ],
)
def test_what_the_hub_lacks(hub, model, options, message):
    with pytest.raises(OnnxproofError, match=message):
        fetched(model, **options)


@pytest.mark.parametrize("failure", ["offline", "hang up", 503, 429])
def test_without_the_hub_the_cache_gives_the_same_answer(hub, monkeypatch, failure):
    hub.revisions["main"] = SENTENCE | OTHERS
    online = fetched(REPO)
    hub.requests.clear()
    hub.failure = failure
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    offline = fetched(REPO)
    for field in ("framework", "library", "task", "weights", "folder", "commit"):
        assert getattr(offline, field) == getattr(online, field)
    assert "cached snapshot" in offline.evidence[0].reason
    assert len(hub.requests) == (0 if failure == "offline" else 3)
    with pytest.raises(OnnxproofError, match="nor in the cache"):
        fetched(REPO, cache_dir="empty")


def test_a_look_at_a_newer_commit_leaves_the_older_one_usable_offline(hub):
    older = fetched(REPO)
    hub.revisions["main"] = SHARDED
    assert detect_checkpoint(REPO, HubOptions()).weights == SHARDS
    hub.failure = 503
    assert fetched(REPO).folder == older.folder


def test_a_cached_copy_without_weights_is_refused(hub):
    detect_checkpoint(REPO, HubOptions())
    hub.failure = 503
    with pytest.raises(OnnxproofError, match=r"cached copy .* lacks model\.safetensors"):
        fetched(REPO)


def test_the_hubs_tag_is_only_advice(hub):
    hub.revisions["main"] = PLAIN | {"config.json": {"model_type": "t5"}}
    found = detect_checkpoint(REPO, HubOptions())
    assert found.task is None
    assert "text2text-generation" in found.evidence[-1].reason


def test_an_earlier_export_does_not_make_a_hub_name_a_path(hub, tmp_path):
    write(tmp_path / "team" / "model2", stubs("model.onnx", "config.json"))
    assert detect_checkpoint(REPO, HubOptions()).location.repo == REPO


def test_a_full_disk_names_the_cache(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("onnxproof.detection.hub.hf_hub_download", full)
    with pytest.raises(OnnxproofError, match=r"No space left.*--cache_dir"):
        fetched(REPO)
