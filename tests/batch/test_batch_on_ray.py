import tempfile
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from unittest.mock import MagicMock

import psutil
import pytest
from batch import batch_zoo as zoo
from batch.batch_zoo import pair, read_summary, save_zoo, verdicts, write_manifest

from onnxproof.batch.job import Job, Survey
from onnxproof.batch.task import JobTask
from onnxproof.core.errors import OnnxproofError


@pytest.fixture
def ray_folders():
    """Ray's socket paths must be short, which pytest's folders are not."""
    with tempfile.TemporaryDirectory() as folder:
        yield {"RAY_TMPDIR": folder, "TMPDIR": folder, "HOME": folder}


def addresses_used(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    return {ip_address(address.removeprefix("::ffff:")) for address in found}


def test_a_worker_killed_midway_is_replaced(tmp_path, ray_folders):
    manifest = write_manifest(save_zoo(tmp_path), pair("endless"), pair("wrong"))
    with zoo.started_batch(manifest, tmp_path / "out", "--ray", "local", "--jobs", "1", **ray_folders) as batch:
        job = zoo.job_process(batch, "endless.onnx")
        worker, processes = job.parent(), batch.children(recursive=True)
        addresses = addresses_used([batch, *processes])
        assert addresses and all(address.is_loopback for address in addresses)
        assert not any(word.endswith("dashboard.py") for each in batch.children() for word in each.cmdline())
        assert worker in processes
        zoo.save_operator(tmp_path / "fixed.onnx").replace(tmp_path / "endless.onnx")  # so that the retry ends
        worker.kill()
        _, errors = batch.communicate()
    assert batch.returncode == 1, errors
    assert verdicts(tmp_path / "out") == {"endless": "pass", "wrong": "fail"}
    assert zoo.all_gone(processes)
    assert not [*tmp_path.rglob(".onnxproof*"), *Path(ray_folders["TMPDIR"]).glob("onnxproof*")]


def test_a_job_that_no_node_can_hold_ends_with_a_message(tmp_path, monkeypatch):
    from onnxproof.batch import ray_pool

    node = {"Alive": True, "Resources": {"CPU": 1, "memory": 4e9}}

    def wait(references, timeout):
        node["Alive"] = False
        return [], references

    cluster = MagicMock(wait=wait, nodes=lambda: [node, {"Alive": True, "Resources": {"memory": 9e9}}])
    monkeypatch.setattr(ray_pool, "ray", cluster)
    monkeypatch.setattr(ray_pool, "_PATIENCE_SECONDS", 0)
    pool, results = ray_pool.RayPool(None, []), []
    pool.run([JobTask(Job("a", "export", ("a",), tmp_path), tmp_path, Survey(None, 8 * 10**9, {}))], results.append)
    assert [(each.verdict, each.reason[:34]) for each in results] == [("error", "No Ray node has one CPU and 4.0 GB")]
    with pytest.raises(OnnxproofError, match="No Ray node has a CPU"):
        pool.versions()
    assert cluster.cancel.call_count == 2


def test_a_local_cluster_starts_without_the_dashboards_process(monkeypatch):
    import ray
    from ray._private.node import Node

    from onnxproof.batch.ray_session import _start_here

    def init(*arguments, **options):
        assert Node.start_api_server is not original
        raise RuntimeError("no cluster")

    original = Node.start_api_server
    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(RuntimeError, match="no cluster"):
        _start_here(1, {})
    assert Node.start_api_server is original


@pytest.mark.slow
def test_twenty_models_give_the_same_summary_here_and_on_ray(tmp_path, ray_folders):
    from support.onnx_graphs import save_encoder
    from support.tiny_models import tiny_model

    entries = []
    for number in range(6):
        tiny_model("text-classification", seed=number).save_pretrained(tmp_path / f"bert-{number}")
        entries.append(f'[[export]]\nmodel = "bert-{number}"\n')
    (tmp_path / "bert-0" / "model.safetensors").write_bytes(b"cut short")
    for number in range(14):
        gain = {"gain": [1.1 + number / 10] * 32}
        for side, tanh in (("original", False), ("copy", number == 0)):
            save_encoder(tmp_path / f"{side}-{number}.onnx", tanh, change_weights=lambda old, new=gain: old | new)
        entries.append(f'[[verify]]\nmodel = "original-{number}.onnx"\nonnx = "copy-{number}.onnx"\n')
    (tmp_path / "copy-1.onnx").write_bytes((tmp_path / "copy-1.onnx").read_bytes()[:500])
    manifest = write_manifest(tmp_path, *entries)

    with (
        zoo.started_batch(manifest, tmp_path / "here", **ray_folders) as here,
        zoo.started_batch(manifest, tmp_path / "ray", "--ray", "local", **ray_folders) as on_ray,
    ):
        for batch in (here, on_ray):
            _, errors = batch.communicate()
            assert batch.returncode == 1, errors
    broken = {name: verdict for name, verdict in verdicts(tmp_path / "here").items() if verdict != "pass"}
    assert broken == {"bert-0": "error", "copy-0": "fail", "copy-1": "fail"}
    assert len(verdicts(tmp_path / "here")) == 20
    assert read_summary(tmp_path / "here") == read_summary(tmp_path / "ray")
    assert (tmp_path / "here" / "summary.html").read_bytes() == (tmp_path / "ray" / "summary.html").read_bytes()
