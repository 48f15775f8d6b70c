"""Windows gives symbolic links only to some users, and keeps no time of a file's last change."""

import errno
import json
from pathlib import Path

import pytest
from detection.checkpoint_folders import BERT, PLAIN, SAFETENSORS, fetched, write

from onnxproof.batch import job
from onnxproof.sources.readable_folder import ADAPTER_FOLDER, readable_folder


@pytest.mark.parametrize("refused", [["symlink_to"], ["symlink_to", "hardlink_to"]])
def test_an_adapter_on_a_recoded_base_needs_no_link(tmp_path, monkeypatch, refused):
    def refuse(*_):
        raise OSError(errno.EPERM, "A required privilege is not held by the client")

    for name in refused:
        monkeypatch.setattr(Path, name, refuse)
    base = write(tmp_path / "base", PLAIN | {"config.json": json.dumps(BERT).encode("utf-16")})
    adapter = {"adapter_config.json": {"base_model_name_or_path": str(base)}, "adapter_model.safetensors": SAFETENSORS}
    view = readable_folder(fetched(write(tmp_path / "adapter", adapter)), tmp_path)
    assert json.loads((view / "config.json").read_text()) == BERT
    for name in ("model.safetensors", f"{ADAPTER_FOLDER}/adapter_model.safetensors"):
        assert (view / name).read_bytes() == SAFETENSORS


def test_a_hash_is_not_trusted_where_a_change_leaves_no_trace(tmp_path, monkeypatch):
    path = write(tmp_path, {"graph": "new"}) / "graph"
    stale = job.stamp(path).model_copy(update={"sha256": "old"})
    assert job.stamp(path, stale) == stale
    monkeypatch.setattr(job, "_HAS_CHANGE_TIME", False)
    assert job.stamp(path, stale) != stale
