import pytest
import torch
import transformers
from detection.checkpoint_folders import BERT, stubs, write
from huggingface_hub import constants

from onnxproof import OnnxproofError, TasksManager


@pytest.mark.parametrize(
    ("files", "framework"),
    [
        (["pytorch_model.bin"], "pt"),
        (["pytorch_model-00001-of-00002.bin"], "pt"),
        (["model.safetensors"], "pt"),
        (["model-00001-of-00002.safetensors"], "pt"),
        (["model_index.json", "unet/diffusion_pytorch_model.safetensors"], "pt"),
        (["model_index.json", "unet/diffusion_pytorch_model.bin"], "pt"),
        (["config_sentence_transformers.json"], "pt"),
        (["tf_model.h5"], "tf"),
        (["tf_model.h5", "pytorch_model.bin"], "pt"),
    ],
)
def test_specified_indicators(tmp_path, files, framework):
    folder = write(tmp_path, stubs(*files))
    assert TasksManager.determine_framework(folder) == TasksManager.determine_framework(str(folder)) == framework


def test_the_users_framework_bypasses_detection(tmp_path):
    assert TasksManager.determine_framework(tmp_path / "absent", framework="tf") == "tf"


def test_custom_file_names_need_the_framework_to_be_given(tmp_path):
    with pytest.raises(FileNotFoundError, match="--framework"):
        TasksManager.determine_framework(write(tmp_path, stubs("weights.dat")))


def test_a_hub_name_is_found_in_the_cached_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    snapshot = f"snapshots/{'a' * 40}"
    files = {"refs/main": "a" * 40, f"{snapshot}/config.json": BERT, f"{snapshot}/tf_model.h5": b""}
    write(tmp_path / "models--team--model", files)
    assert TasksManager.determine_framework("team/model", cache_dir=tmp_path) == "tf"
    assert TasksManager.infer_library_from_model("team/model", cache_dir=tmp_path) == "transformers"
    assert TasksManager.infer_task_from_model("team/model", cache_dir=tmp_path) == "text-classification"


def test_paths_models_and_classes_give_the_same_answers(qa_model, qa_checkpoint):
    subclass = type("Mine", (type(qa_model),), {})
    for model in (qa_checkpoint, str(qa_checkpoint), qa_model, type(qa_model), subclass):
        assert TasksManager.determine_framework(model) == "pt"
        assert TasksManager.infer_library_from_model(model) == "transformers"
        assert TasksManager.infer_task_from_model(model) == "question-answering"
    assert TasksManager.infer_task_from_model(transformers.AutoModelForMaskedLM) == "fill-mask"


def test_what_cannot_be_told_is_an_error():
    assert TasksManager.infer_library_from_model(torch.nn.ReLU()) == "torch"
    with pytest.raises(OnnxproofError, match="task of ReLU"):
        TasksManager.infer_task_from_model(torch.nn.ReLU())
    with pytest.raises(OnnxproofError, match="known library"):
        TasksManager.infer_library_from_model(3)


def test_loading_detects_the_framework_unless_it_is_given(qa_model, qa_checkpoint, monkeypatch):
    asked, determine = [], TasksManager.determine_framework
    monkeypatch.setattr(TasksManager, "determine_framework", lambda *given: asked.append(given[0]) or determine(*given))
    loaded = TasksManager.get_model_from_task("auto", qa_checkpoint)
    assert torch.equal(loaded.qa_outputs.weight, qa_model.qa_outputs.weight)
    bare = TasksManager.get_model_from_task("default", str(qa_checkpoint), framework="pt", torch_dtype=torch.float16)
    assert (type(bare), bare.dtype) == (transformers.BertModel, torch.float16)
    assert asked == [qa_checkpoint]
    with pytest.raises(OnnxproofError, match="no bert model for the task"):
        TasksManager.get_model_from_task("object-detection", qa_checkpoint)
