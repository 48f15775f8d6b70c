import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from onnxproof import DummyInputGenerator, ExporterConfig, NormalizedConfig, OnnxConfig, OnnxproofError

LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXT, IMAGE = {**LAYERS, "vocab_size": 30}, {**LAYERS, "image_size": 8, "patch_size": 4}
AUDIO = {**TEXT, "conv_dim": (4,), "conv_stride": (50,), "conv_kernel": (50,), "num_conv_pos_embedding_groups": 2}
TWO_STACKS = {"vocab_size": 30, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
WHISPER = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 10, "pad_token_id": 0}


def test_specified_defaults():
    assert ExporterConfig.ATOL_FOR_VALIDATION == 1e-5
    assert ExporterConfig.ATOL_FOR_VALIDATION_FOR_EACH_OUTPUT == {}
    assert ExporterConfig.NORMALIZED_CONFIG_CLASS is None
    assert ExporterConfig.DUMMY_INPUT_GENERATOR_CLASSES == ()
    assert OnnxConfig().is_torch_support_available and OnnxConfig().is_transformers_support_available
    with pytest.raises(TypeError, match="inputs"):
        ExporterConfig(None, "fill-mask")


def test_specified_outputs_of_each_task():
    embeds = ["text_embeds", "image_embeds"]
    with_logits = (
        "audio-classification automatic-speech-recognition fill-mask image-classification image-segmentation "
        "multiple-choice semantic-segmentation text2text-generation text-classification text-generation "
        "token-classification"
    )
    expected = {task: ["logits"] for task in with_logits.split()} | {
        "depth-estimation": ["predicted_depth"],
        "feature-extraction": ["last_hidden_state"],
        "object-detection": ["logits", "pred_boxes"],
        "question-answering": ["start_logits", "end_logits"],
        "zero-shot-image-classification": ["logits_per_image", "logits_per_text", *embeds],
        "zero-shot-object-detection": ["logits", "pred_boxes", *embeds],
    }
    assert len(expected) == 17
    assert expected == ExporterConfig._TASK_TO_COMMON_OUTPUTS
    assert {task: list(OnnxConfig(None, task).outputs) for task in expected} == expected
    assert OnnxConfig(None, "causal-lm-with-past").outputs == {"logits": {0: "batch_size", 1: "sequence_length"}}
    with pytest.raises(OnnxproofError, match="Set `outputs`"):
        list(OnnxConfig(None, "weather").outputs)


@pytest.mark.parametrize(
    ("model_class", "settings", "task", "names"),
    [
        ("BertForMultipleChoice", TEXT, "multiple-choice", "input_ids attention_mask token_type_ids"),
        ("GPT2LMHeadModel", {"n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 30, "n_positions": 9},
         "text-generation", "input_ids attention_mask position_ids"),
        ("ViTModel", IMAGE, "feature-extraction", "pixel_values"),
        ("CLIPModel", {"text_config": TEXT, "vision_config": IMAGE}, "zero-shot-image-classification",
         "input_ids attention_mask pixel_values"),
        ("Wav2Vec2ForCTC", AUDIO, "automatic-speech-recognition", "input_values"),
        ("WhisperForConditionalGeneration", TWO_STACKS | WHISPER, "automatic-speech-recognition",
         "input_features decoder_input_ids"),
    ],
)  # fmt: skip
def test_models_accept_the_standard_inputs(model_class, settings, task, names):
    model_class = getattr(transformers, model_class)
    model = model_class(model_class.config_class(**settings)).eval()
    config = OnnxConfig(model.config, task)
    inputs = config.generate_dummy_inputs(batch_size=3)
    assert list(inputs) == names.split()
    result = model(**inputs)
    assert all(len(result[name]) == 3 for name in config.outputs)


class StateGenerator(DummyInputGenerator):
    SUPPORTED_INPUT_NAMES = ("state",)

    def __init__(self, task, normalized_config, batch_size=5, **kwargs):
        self.shape = [batch_size, kwargs["sequence_length"], normalized_config.hidden_size]

    def generate(self, input_name, framework="pt", int_dtype="int64", float_dtype="fp32"):
        return self.random_float_tensor(self.shape, framework=framework, dtype=float_dtype)


class StateConfig(OnnxConfig):
    NORMALIZED_CONFIG_CLASS = NormalizedConfig.with_args(hidden_size="core.width")
    DUMMY_INPUT_GENERATOR_CLASSES = (StateGenerator,)

    @property
    def inputs(self):
        return {"state.0": {0: "batch_size"}, "attention_mask": {0: "batch_size"}}


def test_a_users_generator_works_beside_the_standard_one():
    config = StateConfig(SimpleNamespace(core={"width": 7}), float_dtype="fp16")
    assert config.generate_dummy_inputs()["state.0"].shape == (5, 16, 7)
    made = config.generate_dummy_inputs("np", batch_size=2, sequence_length=3)
    assert {name: (array.shape, array.dtype.name) for name, array in made.items()} == {
        "state.0": ((2, 3, 7), "float16"),
        "attention_mask": ((2, 3), "int64"),
    }
    config.DUMMY_INPUT_GENERATOR_CLASSES = ()
    with pytest.raises(OnnxproofError, match=r"no generator for the input state\.0"):
        config.generate_dummy_inputs()


def test_normalized_config():
    class Renamed(NormalizedConfig):
        NUM_LAYERS = "depth"

    config = copy.deepcopy(Renamed(SimpleNamespace(depth=3, colour=0, vocab_size=None)))
    assert (config.num_layers, config.colour) == (3, 0)
    assert not config.has_attribute("vocab_size")
    assert NormalizedConfig({"a": 1}, allow_new=True, b="a").b == 1
    with pytest.raises(AttributeError, match="allow_new"):
        NormalizedConfig({"a": 1}, b="a")


def test_generator_helpers():
    make = DummyInputGenerator
    assert set(make.random_int_tensor([500], 5, min_value=3).tolist()) == {3, 4}
    assert make.random_float_tensor([2], dtype="bf16").dtype == torch.bfloat16
    mask = make.random_mask_tensor([3, 6], padding_side="left", framework="np")
    assert mask[:, -1].all() and mask[:, 0].tolist() == [1, 0, 0]
    zeros = make.constant_tensor([1, 2], 0, dtype=torch.int32)
    padded = make.pad_input_on_dim(zeros, dim=1, desired_length=4)
    assert (padded.tolist(), padded.dtype) == ([[0, 0, 1, 1]], torch.int32)
    assert make.concat_inputs([np.ones(1), np.zeros(1)], 0).tolist() == [1, 0]
    with pytest.raises(OnnxproofError, match="pt or np"):
        make.constant_tensor([1], framework="tf")
