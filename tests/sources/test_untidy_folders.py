"""Folders as people have them, through the loading that `export` does."""

import codecs
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from detection.checkpoint_folders import LFS_POINTER
from support.library_models import opened

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.core.text import silent
from onnxproof.detection.files import copy_side_files
from onnxproof.sources.opening import obtain
from onnxproof.sources.readable_folder import size_in_float32

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(qa_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return shutil.copytree(qa_checkpoint, tmp_path / "mon modèle")


def write(folder, *names, content=b"stray"):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def pickled(folder, model, **more):
    import torch

    (folder / WEIGHTS).unlink()
    torch.save(model.state_dict() | more, folder / "pytorch_model.bin")


def sharded(folder, model):
    (folder / WEIGHTS).unlink()
    model.save_pretrained(folder, max_shard_size="8KB")


def sole_variant(folder, model):
    (folder / WEIGHTS).rename(folder / "model.fp16.safetensors")


def trainer_checkpoint(folder, model):
    write(folder, "optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin", "trainer_state.json")


def training_run(folder, model):
    trainer_checkpoint(folder, model)
    run = folder.with_name("run")
    write(run, "notes.txt")
    write(run, f"checkpoint-900/{WEIGHTS}")
    folder.rename(run / "checkpoint-1000")
    return run


def from_windows(folder, model):
    config = folder / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))


def with_strays(folder, model):
    write(folder, f"._{WEIGHTS}", "._config.json", "._vocab.txt", "sentence_pairs.csv", "onnx/model.onnx")


def weights_file(folder, model):
    return folder / WEIGHTS


def under_home(folder, model):
    return f"~/{folder.name}"


@pytest.mark.parametrize(
    "arrange",
    [
        pickled,
        sharded,
        sole_variant,
        trainer_checkpoint,
        training_run,
        from_windows,
        with_strays,
        weights_file,
        under_home,
    ],
)
def test_it_loads_whole_and_only_side_files_are_copied(arrange, folder, qa_model, tmp_path):
    import torch

    named = arrange(folder, qa_model) or folder

    original = opened(named, tmp_path)
    copy_side_files(obtain(named, LoadOptions(), silent), tmp_path / "out")

    torch.testing.assert_close(original.module.state_dict(), qa_model.state_dict(), rtol=0, atol=0)
    assert original.describe().notes == ()
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"config.json", "vocab.txt"}


def test_a_pickle_runs_no_code(folder, qa_model, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pickled(folder, qa_model, extra=MakesAFolder())

    with pytest.raises(OnnxproofError, match=r"pytorch_model\.bin.*more than tensors"):
        opened(folder, tmp_path)
    assert not (tmp_path / "ran").exists()


def only_as(*names):
    return lambda folder, model: (
        write(folder, *names, content=(folder / WEIGHTS).read_bytes()) or (folder / WEIGHTS).unlink()
    )


def without_a_shard(folder, model):
    sharded(folder, model)
    next(folder.glob("model-00002-*")).unlink()


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr("onnxproof.workflows.reporting.open_network", lambda *_: pytest.fail("the model was loaded"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, _: (folder / WEIGHTS).write_bytes(LFS_POINTER), r"model\.safetensors .*git lfs pull"),
        (lambda folder, _: os.truncate(folder / WEIGHTS, 9000), r"model\.safetensors is truncated.*again"),
        (without_a_shard, r"lacks model-00002-.*again"),
        (lambda folder, _: (folder / "config.json").write_text("{,"), r"config\.json is not valid JSON.*Correct"),
        (only_as(), r"no .*weights"),
        (only_as("model-q4.gguf"), r"GGUF"),
        (only_as("flax_model.msgpack"), r"Flax"),
        (only_as("model.fp16.safetensors", "model.bf16.safetensors"), r"several variants.*Give the path"),
    ],
)
def test_an_unusable_folder_is_refused_before_slow_work(damage, message, folder, qa_model, tmp_path, no_slow_work):
    damage(folder, qa_model)

    with pytest.raises(OnnxproofError, match=message):
        onnxproof.export(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_mistyped_path_or_task_suggests_the_nearest(folder, tmp_path, no_slow_work):
    with pytest.raises(OnnxproofError, match=r"Did you mean .*mon modèle\?"):
        onnxproof.export(tmp_path / "mon modele", tmp_path / "out")
    with pytest.raises(OnnxproofError, match=r"Did you mean '?question-answering"):
        onnxproof.export(folder, tmp_path / "out", task="question-answerin")


def test_half_weights_need_twice_their_room(tmp_path):
    path = tmp_path / WEIGHTS
    safetensors.numpy.save_file({"half": np.zeros(1000, np.float16), "whole": np.zeros(10, np.float32)}, path)
    assert size_in_float32(path) == path.stat().st_size + 2000


def test_a_full_disk_is_refused_before_slow_work(folder, tmp_path, monkeypatch, no_slow_work):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))

    with pytest.raises(OnnxproofError, match=r"too full.*another disk"):
        onnxproof.export(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]
