import os

import onnx
import pytest
from batch.batch_zoo import jobs_of, pair, save_operator, save_zoo, write_manifest
from detection.checkpoint_folders import PLAIN, SAFETENSORS, write
from support.mock_hub import hub
from support.onnx_graphs import matrices, save_graph

from onnxproof.batch.job import survey

__all__ = ["hub"]


def surveyed(folder, entry, versions=None, known=None):
    (job,) = jobs_of(write_manifest(folder, entry))
    return survey(job, folder / "model" / "out", versions or {}, known or {})


def test_a_pair_changes_with_its_files_options_and_libraries_and_nothing_else(tmp_path):
    first = surveyed(save_zoo(tmp_path), pair("right"))
    save_operator(tmp_path / "wrong.onnx", "Neg")
    save_operator(tmp_path / "right.onnx")
    assert surveyed(tmp_path, pair("right", "timeout = 5\ntoken = 'x'")).fingerprint == first.fingerprint
    others = [surveyed(tmp_path, pair("right", "seed = 1")), surveyed(tmp_path, pair("right"), {"onnxruntime": "9"})]
    before = (tmp_path / "right.onnx").stat()
    save_operator(tmp_path / "right.onnx", "Tanh")
    os.utime(tmp_path / "right.onnx", ns=(before.st_atime_ns, before.st_mtime_ns))
    others.append(surveyed(tmp_path, pair("right"), known=first.inputs))
    assert len({each.fingerprint for each in (first, *others)} - {None}) == 4


@pytest.mark.parametrize("changed", ["weights.bin", "texts/a.txt"])
def test_external_data_and_samples_count(tmp_path, changed):
    text = "g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }"
    path = save_graph(save_zoo(tmp_path) / "big.onnx", text, matrices(w=(4, 4)))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    write(tmp_path, {"texts/a.txt": b"one"})
    first = surveyed(tmp_path, pair("big", "inputs = 'texts'"))
    (tmp_path / changed).write_bytes(bytes(64))
    assert surveyed(tmp_path, pair("big", "inputs = 'texts'")).fingerprint not in (first.fingerprint, None)


def test_memory_follows_the_weights_and_an_output_inside_the_model_is_no_change(tmp_path):
    write(tmp_path / "model", PLAIN)
    first = surveyed(tmp_path, "export = ['model']")
    write(tmp_path / "model" / "out", {"summary.json": {}})
    assert first.fingerprint and surveyed(tmp_path, "export = ['model']").fingerprint == first.fingerprint
    assert first.memory == 10**9 + 6 * len(SAFETENSORS)
    assert surveyed(tmp_path, "export = [{model = 'model', memory_gb = 3}]").memory == 3 * 10**9


def test_a_hub_model_changes_with_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    found = []
    for commit in ("a" * 40, "b" * 40, "a" * 40):
        write(tmp_path / "cache/models--team--bert/snapshots" / commit, PLAIN)
        write(tmp_path / "cache/models--team--bert", {"refs/main": commit.encode()})
        found.append(surveyed(tmp_path, "export = [{model = 'team/bert', cache_dir = 'cache'}]"))
    assert found[0].fingerprint == found[2].fingerprint != found[1].fingerprint
    assert found[0].memory == 10**9 + 6 * len(SAFETENSORS)


def test_weights_that_are_not_downloaded_yet_are_sized_by_the_hub(tmp_path, hub):
    hub.revisions["main"] = PLAIN
    assert surveyed(tmp_path, "export = ['team/model']").memory == 10**9 + 6 * len(SAFETENSORS)
    assert not list(tmp_path.rglob("model.safetensors"))


def test_a_hub_adapter_is_sized_by_its_base_and_changes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    adapter = {"adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "team/bert"}}
    found = []
    for commit in ("a" * 40, "b" * 40):
        for name, files, at in (
            ("bert", PLAIN, commit),
            ("lora", adapter | {"adapter_model.safetensors": SAFETENSORS}, "c" * 40),
        ):
            write(tmp_path / f"cache/models--team--{name}/snapshots" / at, files)
            write(tmp_path / f"cache/models--team--{name}", {"refs/main": at.encode()})
        found.append(surveyed(tmp_path, "export = [{model = 'team/lora', cache_dir = 'cache'}]"))
    assert len({each.fingerprint for each in found} - {None}) == 2
    assert found[0].memory == 10**9 + 12 * len(SAFETENSORS)


def test_a_variant_changes_with_the_other_graphs_of_its_set(tmp_path):
    for name in ("decoder_model_merged_quantized", "encoder_model_quantized"):
        save_operator(save_zoo(tmp_path) / f"{name}.onnx")
    first = surveyed(tmp_path, pair("decoder_model_merged_quantized"))
    save_operator(tmp_path / "encoder_model_quantized.onnx", "Neg")
    assert surveyed(tmp_path, pair("decoder_model_merged_quantized")).fingerprint not in (first.fingerprint, None)
