import pytest
from detection.checkpoint_folders import (
    BERT,
    CUSTOM,
    LFS_POINTER,
    PLAIN,
    SAFETENSORS,
    SENTENCE,
    SHARDED,
    SHARDS,
    fetched,
    stubs,
    torch_archive,
    without,
    write,
)

from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.files import side_files

CONFIG = {"config.json": BERT}
ADOPTED = {"config.json": BERT | {"auto_map": {"AutoModel": "modeling_bert.BertModel"}}}


@pytest.mark.parametrize(
    "files",
    [
        PLAIN | {"._config.json": b"\0\5", "._model.safetensors": b"\0\5", "results.json": "{"},
        PLAIN | {"pytorch_model.bin": LFS_POINTER},
        PLAIN | ADOPTED,
        SHARDED,
        SENTENCE,
        CONFIG | {"pytorch_model.bin": torch_archive()},
        CONFIG | {"pytorch_model.bin": b"\x80\x02 the format before zip"},
    ],
)
def test_sound_folders_pass(tmp_path, files):
    assert fetched(write(tmp_path, files)).folder == tmp_path


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (PLAIN | {"model.safetensors": LFS_POINTER}, r"model\.safetensors is a Git LFS pointer.*git lfs pull"),
        (CONFIG | {"pytorch_model.bin": LFS_POINTER}, r"pytorch_model\.bin is a Git LFS pointer"),
        (PLAIN | {"tokenizer.json": LFS_POINTER}, r"tokenizer\.json is a Git LFS pointer"),
        (PLAIN | {"spiece.model": LFS_POINTER}, r"spiece\.model is a Git LFS pointer"),
        (PLAIN | {"model.safetensors": SAFETENSORS[:-10]}, r"model\.safetensors is truncated"),
        (PLAIN | {"model.safetensors": b""}, r"model\.safetensors is empty"),
        (PLAIN | {"model.safetensors": b"<!DOCTYPE html>"}, r"model\.safetensors is a web page"),
        (CONFIG | {"pytorch_model.bin": torch_archive()[:-30]}, r"pytorch_model\.bin is truncated"),
        (CONFIG | {"pytorch_model.bin": b"hello"}, r"pytorch_model\.bin is not a PyTorch"),
        (SENTENCE | {"2_Dense/model.safetensors": SAFETENSORS[:20]}, r"2_Dense/model\.safetensors is truncated"),
        (without(SHARDED, SHARDS[1]), f"lacks {SHARDS[1]}"),
        (SHARDED | {"model.safetensors.index.json": {"weight_map": {"a": "../x"}}}, r"lacks \.\./x"),
        (without(SHARDED, "model.safetensors.index.json"), r"no model\.safetensors\.index\.json"),
        (PLAIN | {"config.json": '{\n"a": 1,,'}, r"config\.json is not valid JSON.*line 2"),
        (PLAIN | {"config.json": []}, r"config\.json should hold a JSON object"),
        (PLAIN | {"tokenizer_config.json": "{"}, r"tokenizer_config\.json is not valid JSON"),
        (without(PLAIN, "config.json"), r"no config\.json"),
        (CONFIG | {"model_best.safetensors": SAFETENSORS}, r"Rename it to model\.safetensors"),
        (CUSTOM, r"modeling_homemade\.Homemade.*--trust-remote-code"),
        (SENTENCE | {"modules.json": [{"path": "", "type": "own.Stage"}]}, r"own\.Stage.*--trust-remote-code"),
        (
            {
                "adapter_config.json": {"base_model_name_or_path": "/no/such/base"},
                "adapter_model.safetensors": SAFETENSORS,
            },
            "PEFT adapter for /no/such/base.*base_model_name_or_path",
        ),
    ],
)
def test_unusable_folders_are_refused_in_one_line(tmp_path, files, message):
    with pytest.raises(OnnxproofError, match=message) as caught:
        fetched(write(tmp_path, files))
    assert "\n" not in str(caught.value)


def test_a_dangling_link_is_named(tmp_path):
    (write(tmp_path, CONFIG) / "model.safetensors").symlink_to("gone")
    with pytest.raises(OnnxproofError, match=r"model\.safetensors: it is a link"):
        fetched(tmp_path)


def test_a_given_framework_without_its_weights(tmp_path):
    with pytest.raises(OnnxproofError, match=r"no TensorFlow weights, only model\.safetensors"):
        fetched(write(tmp_path, PLAIN), framework="tf")


def test_side_files_are_what_a_consumer_needs(tmp_path):
    texts = ["vocab.txt", "merges.txt", "spiece.model", "source.spm", "additional_chat_templates/tools.jinja"]
    configs = ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"]
    strays = ["trainer_state.json", "onnxproof.json", "._vocab.txt", "notes.txt", "train.py", "onnx/config.json"]
    write(tmp_path, SHARDED | stubs(*texts, *strays, "optimizer.pt") | {name: {} for name in configs})
    assert side_files(fetched(tmp_path)) == tuple(sorted(["config.json", *texts, *configs]))


def test_side_files_include_sentence_stages(tmp_path):
    assert set(side_files(fetched(write(tmp_path, SENTENCE)))) == set(SENTENCE) - {"model.safetensors"}


def test_side_files_include_named_code_and_its_imports(tmp_path):
    tokenizer = {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Slow", None]}}, "words.py": ""}
    found = side_files(fetched(write(tmp_path, CUSTOM | tokenizer | stubs("train.py")), trust_remote_code=True))
    assert set(found) == {*CUSTOM, *tokenizer} - {"model.safetensors"}
