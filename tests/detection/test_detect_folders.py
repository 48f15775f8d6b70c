import pytest
from detection.checkpoint_folders import BERT, PLAIN, SENTENCE, SHARDED, SHARDS, stubs, without, write

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.detect import detect_checkpoint, detect_framework, detect_library

HUB = HubOptions()
CONFIG = {"config.json": BERT}
PIPELINE = {
    "model_index.json": {
        "_class_name": "StableDiffusionPipeline",
        "unet": ["diffusers", "U"],
        "vae": ["diffusers", "V"],
    },
    **stubs("unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"),
    **stubs("vae/diffusion_pytorch_model.bin", "spare_vae/diffusion_pytorch_model.bin", "all-in-one.safetensors"),
}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("onnxproof.detection.hub.list_hub", lambda location, *_: pytest.fail(f"asked for {location}"))


@pytest.mark.parametrize(
    ("names", "framework"),
    [
        (["pytorch_model.bin"], "pt"),
        (["pytorch_model-00001-of-00002.bin"], "pt"),
        (["model.safetensors.index.json"], "pt"),
        (["model_best.safetensors"], "pt"),
        (["model_index.json", "unet/weights.bin"], "pt"),
        (["config_sentence_transformers.json"], "pt"),
        (["config_sentence_transformers.json", "tf_model.h5"], "pt"),
        (["model.safetensors", "tf_model.h5", "onnx/model.onnx"], "pt"),
        (["tf_model.h5", "training_args.bin", "._model.safetensors"], "tf"),
        (["tf_model-00001-of-00002.h5"], "tf"),
        (["saved_model.pb"], "tf"),
        (["net.keras"], "tf"),
        (["onnx/model.onnx"], "onnx"),
        (["model.onnx", "config_sentence_transformers.json"], "onnx"),
        (["model_index.json", "unet/model.onnx"], "onnx"),
    ],
)
def test_framework_comes_from_names_alone(tmp_path, names, framework):
    assert detect_framework(write(tmp_path, stubs("config.json", *names)), HUB) == framework


def test_a_given_framework_bypasses_detection():
    assert detect_framework("no/such-model", HUB, framework="TensorFlow") == "tf"


@pytest.mark.parametrize(("installed", "framework"), [({"tensorflow"}, "tf"), ({"torch", "tensorflow"}, "pt")])
def test_what_is_installed_only_breaks_ties(tmp_path, monkeypatch, installed, framework):
    monkeypatch.setattr("onnxproof.detection.library.find_spec", lambda name: name if name in installed else None)
    assert detect_framework(write(tmp_path / "a", stubs("tf_model.h5", "pytorch_model.bin")), HUB) == framework
    assert detect_framework(write(tmp_path / "b", stubs("pytorch_model.bin")), HUB) == "pt"


def test_no_framework_says_how_to_specify_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="--framework"):
        detect_framework(write(tmp_path, stubs("README.md")), HUB)


@pytest.mark.parametrize(
    ("files", "library", "task", "weights"),
    [
        (PLAIN, "transformers", "text-classification", ["model.safetensors"]),
        (
            PLAIN | stubs("pytorch_model.bin", "sentence_pairs.csv", "onnx/model.onnx") | {"modules.json": ["a"]},
            "transformers",
            "text-classification",
            ["model.safetensors"],
        ),
        (SHARDED | stubs("model-00001-of-00003.safetensors"), "transformers", "text-classification", SHARDS),
        (CONFIG | stubs("tf_model.h5"), "transformers", "text-classification", ["tf_model.h5"]),
        (SENTENCE, "sentence_transformers", "feature-extraction", ["model.safetensors", "2_Dense/model.safetensors"]),
        (
            PLAIN | {"config.json": BERT | {"sbert_ce_default_activation_function": "Identity"}},
            "sentence_transformers",
            "text-classification",
            ["model.safetensors"],
        ),
        (
            PLAIN | {"config_sentence_transformers.json": {"model_type": "CrossEncoder"}},
            "sentence_transformers",
            "text-classification",
            ["model.safetensors"],
        ),
        (PLAIN | {"config.json": {"architecture": "resnet18"}}, "timm", "image-classification", ["model.safetensors"]),
        (
            PLAIN | {"config.json": {"pretrained_cfg": {}, "num_classes": 0}},
            "timm",
            "feature-extraction",
            ["model.safetensors"],
        ),
        (PIPELINE, "diffusers", None, ["unet/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.bin"]),
        (stubs("net.h5"), "keras", None, ["net.h5"]),
        (stubs("saved_model.pb", "variables/v.index"), "tensorflow", None, ["saved_model.pb", "variables/v.index"]),
        (
            CONFIG | stubs("onnx/model.onnx", "onnx/model_quantized.onnx", "onnx/model_q4f16.onnx"),
            "onnx",
            "text-classification",
            ["onnx/model.onnx"],
        ),
        (stubs("pytorch_model.bin"), "torch", None, ["pytorch_model.bin"]),
    ],
)
def test_library_task_and_weights(tmp_path, files, library, task, weights):
    found = detect_checkpoint(write(tmp_path / "mon modèle", files), HUB, task="auto")
    assert (found.library, found.task, found.weights) == (library, task, tuple(weights))
    assert (found.folder, found.variant) == (tmp_path / "mon modèle", None)
    assert [evidence.about for evidence in found.evidence] == ["source", "framework", "library", "task"]
    assert ("--task" in found.evidence[-1].reason) == (task is None)
    assert detect_library(found.folder, HUB) == library


def test_library_needs_no_weights_but_some_sign(tmp_path):
    assert detect_library(write(tmp_path / "a", {"config.json": {"_diffusers_version": "1"}}), HUB) == "diffusers"
    with pytest.raises(OnnxproofError, match="--library-name"):
        detect_library(write(tmp_path / "b", {}), HUB)


@pytest.mark.parametrize(
    "names",
    [
        ["model.fp16.safetensors"],
        ["pytorch_model.fp16.bin"],
        ["model.fp16-00001-of-00002.safetensors", "model.fp16-00002-of-00002.safetensors"],
    ],
)
def test_a_sole_variant_is_used(tmp_path, names):
    found = detect_checkpoint(write(tmp_path, CONFIG | stubs(*names)), HUB)
    assert (found.weights, found.variant) == (tuple(names), "fp16")


def test_several_variants_need_the_path_of_one(tmp_path):
    write(tmp_path, CONFIG | stubs("model.fp16.safetensors", "model.bf16.safetensors"))
    with pytest.raises(OnnxproofError, match=r"several variants.*model\.bf16\.safetensors.*path"):
        detect_checkpoint(tmp_path, HUB)
    found = detect_checkpoint(tmp_path / "model.bf16.safetensors", HUB)
    assert (found.folder, found.weights, found.variant) == (tmp_path, ("model.bf16.safetensors",), "bf16")


@pytest.mark.parametrize(
    ("name", "framework", "weights"),
    [
        (SHARDS[1], "pt", SHARDS),
        ("config.json", "pt", SHARDS),
        ("pytorch_model.bin", "pt", ("pytorch_model.bin",)),
        ("onnx/model_int8.onnx", "onnx", ("onnx/model_int8.onnx",)),
    ],
)
def test_the_path_of_a_file(tmp_path, name, framework, weights):
    write(tmp_path, SHARDED | stubs("pytorch_model.bin", "onnx/model_int8.onnx"))
    found = detect_checkpoint(tmp_path / name, HUB)
    assert (found.folder, found.framework, found.weights) == (tmp_path, framework, weights)
    assert found.task == "text-classification"


def test_a_linked_weights_file_keeps_the_config_beside_the_link(tmp_path):
    link = write(tmp_path / "snapshot", CONFIG) / "model.safetensors"
    link.symlink_to(write(tmp_path / "blobs", stubs("0a1b")) / "0a1b")
    assert detect_checkpoint(link, HUB).folder == link.parent


def test_a_training_run_means_its_latest_checkpoint_until_it_has_a_final_model(tmp_path):
    for step in (500, 1000):
        write(tmp_path / f"checkpoint-{step}", PLAIN | stubs("optimizer.pt", "training_args.bin"))
    write(tmp_path / "checkpoint-1500", CONFIG)
    write(tmp_path, CONFIG | stubs("model.onnx"))  # an earlier export must not become its own original
    assert detect_checkpoint(tmp_path, HUB).folder == tmp_path / "checkpoint-1000"
    assert detect_checkpoint(write(tmp_path, PLAIN), HUB).folder == tmp_path


def test_home_and_subfolder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = write(tmp_path / "repo" / "encoder", PLAIN)
    assert detect_checkpoint("~/repo", HubOptions(subfolder="./encoder/")).folder == folder
    with pytest.raises(OnnxproofError, match=r"some in encoder\. Choose one with --subfolder"):
        detect_checkpoint("~/repo", HUB)
    with pytest.raises(OnnxproofError, match=r"no subfolder 'encodr'.*repo/encoder\?"):
        detect_checkpoint("~/repo", HubOptions(subfolder="encodr"))


def test_a_loop_of_links_ends(tmp_path):
    (write(tmp_path, PLAIN) / "again").symlink_to(tmp_path)
    assert detect_checkpoint(tmp_path, HUB).weights == ("model.safetensors",)


def test_the_users_choices_win(tmp_path):
    write(tmp_path, SENTENCE | stubs("tf_model.h5"))
    found = detect_checkpoint(tmp_path, HUB, framework="tf", library="transformers", task="causal-lm-with-past")
    assert (found.framework, found.library, found.task) == ("tf", "transformers", "text-generation")
    assert found.weights == ("tf_model.h5",)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"task": "text-clasification"}, "Did you mean 'text-classification'"),
        ({"library": "sentence-transformer"}, "Did you mean 'sentence_transformers'"),
        ({"framework": "jax"}, "Choose pt"),
    ],
)
def test_mistyped_choices_are_refused_before_looking(option, message):
    with pytest.raises(OnnxproofError, match=message):
        detect_checkpoint("some/model", HUB, **option)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("./modls/finetuned", r"Did you mean models/finetuned\?"),
        ("models/fintuned", r"Did you mean models/finetuned\?"),
        ("modls/finetuned", r"Did you mean models/finetuned\?"),
        ("my-modle", r"Did you mean my-model\?"),
        ("my-model/model.safetensor", r"Did you mean my-model/model\.safetensors\?"),
        ("models/secret-project", "hf://models/secret-project"),
        ("weights.safetensors", "does not exist"),
        ("a/b/c", "does not exist"),
        ("C:\\models\\bert", "does not exist"),
        ("x" * 5000 + "/a/b", "does not exist"),
        ("https://example.invalid/model", "not the URL of a model"),
        ("", "empty"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistyped_path_stays_off_the_hub(tmp_path, monkeypatch, typed, message):
    write(tmp_path / "models" / "finetuned", PLAIN)
    write(tmp_path / "my-model", PLAIN)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OnnxproofError, match=message):
        detect_checkpoint(typed, HUB)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model-Q4_K_M.gguf"], r"only GGUF weights \(model-Q4_K_M\.gguf\)"),
        (["flax_model.msgpack"], r"only Flax weights \(flax_model\.msgpack\)"),
        (["best.pt"], r"best\.pt.*--framework pt"),
        (["optimizer.pt", "training_args.bin", "._model.safetensors"], r"has no weights \("),
    ],
)
def test_folders_without_usable_weights(tmp_path, names, message):
    with pytest.raises(OnnxproofError, match=message):
        detect_checkpoint(write(tmp_path, without(PLAIN, "model.safetensors") | stubs(*names)), HUB)
