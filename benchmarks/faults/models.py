"""The originals: small random models of real architectures, and three published checkpoints."""

import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import transformers as tf
from huggingface_hub import snapshot_download

Family = Literal["text", "vision", "audio", "decoder", "encoder-decoder", "multimodal"]


@dataclass(frozen=True)
class Model:
    """Random weights for the config with these `settings`, or else the checkpoint `hub_id`.

    There is no `optimum_task` for an architecture that Optimum does not know.
    """

    family: Family
    architecture: str
    optimum_task: str | None
    settings: dict[str, Any] | None = None
    hub_id: str | None = None


_LAYERS = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT = {"vocab_size": 1000, "max_position_embeddings": 256}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WAV2VEC2 = {
    "vocab_size": 32,
    "conv_dim": (8, 8, 8),
    "conv_kernel": (10, 8, 8),
    "conv_stride": (5, 8, 8),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": 48,
    "mamba_n_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
_LANGUAGE_MODEL = _LAYERS | _TEXT | _TOKENS | {"num_key_value_heads": 2, "head_dim": 8}
_WITH_IMAGES = {
    "text_config": _LANGUAGE_MODEL,
    "vision_config": _LAYERS | {"image_size": 32, "patch_size": 8},
    "image_token_id": 900,
}
_WITH_GRIDS = _WITH_IMAGES | {
    "text_config": _LANGUAGE_MODEL | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 4, "patch_size": 4},
}
_T5 = {"vocab_size": 1000, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_WHISPER = {
    "vocab_size": 1000,
    "d_model": 32,
    "num_mel_bins": 80,
    "max_source_positions": 30,
    "max_target_positions": 64,
    "decoder_start_token_id": 3,
    "begin_suppress_tokens": None,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}

# Optimum's transformers 4 reads these configs too, and would silently ignore a rotary base other than the default.
MODELS = {
    "bert": Model("text", "BertForQuestionAnswering", "question-answering", _LAYERS | _TEXT),
    "distilbert": Model(
        "text",
        "DistilBertForSequenceClassification",
        "text-classification",
        _TEXT | {"dim": 32, "n_heads": 4, "hidden_dim": 48, "n_layers": 2, "num_labels": 3},
    ),
    "vit": Model(
        "vision",
        "ViTForImageClassification",
        "image-classification",
        _LAYERS | {"image_size": 32, "patch_size": 8, "num_labels": 10},
    ),
    "resnet": Model(
        "vision",
        "ResNetForImageClassification",
        "image-classification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 10},
    ),
    "wav2vec2": Model("audio", "Wav2Vec2ForCTC", "automatic-speech-recognition", _LAYERS | _WAV2VEC2),
    "gpt2": Model(
        "decoder",
        "GPT2LMHeadModel",
        "text-generation-with-past",
        _TOKENS | {"vocab_size": 1000, "n_positions": 256, "n_embd": 32, "n_head": 4, "n_layer": 2},
    ),
    "mistral": Model(
        "decoder",
        "MistralForCausalLM",
        "text-generation-with-past",
        _LAYERS | _TEXT | _TOKENS | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 48},
    ),
    "granite": Model("decoder", "GraniteMoeHybridForCausalLM", None, _LAYERS | _TEXT | _TOKENS | _HYBRID),
    "t5": Model(
        "encoder-decoder",
        "T5ForConditionalGeneration",
        "text2text-generation-with-past",
        _T5 | {"decoder_start_token_id": 0},
    ),
    "whisper": Model(
        "encoder-decoder",
        "WhisperForConditionalGeneration",
        "automatic-speech-recognition-with-past",
        _WHISPER | _TOKENS,
    ),
    "idefics3": Model("multimodal", "Idefics3ForConditionalGeneration", None, _WITH_IMAGES | {"pad_token_id": 0}),
    "gemma3": Model("multimodal", "Gemma3ForConditionalGeneration", None, _WITH_IMAGES | {"mm_tokens_per_image": 4}),
    "qwen2_vl": Model("multimodal", "Qwen2VLForConditionalGeneration", None, _WITH_GRIDS),
    "distilbert-sst2": Model(
        "text",
        "DistilBertForSequenceClassification",
        "text-classification",
        hub_id="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "resnet-50": Model("vision", "ResNetForImageClassification", "image-classification", hub_id="microsoft/resnet-50"),
    "distilgpt2": Model("decoder", "GPT2LMHeadModel", "text-generation-with-past", hub_id="distilbert/distilgpt2"),
}


@cache
def load(name: str) -> Any:
    model = MODELS[name]
    architecture = getattr(tf, model.architecture)
    if model.hub_id:
        snapshot_download(model.hub_id, allow_patterns=["*.json", "*.txt"])  # `verify` finds its processor in the cache
        return architecture.from_pretrained(model.hub_id, dtype=torch.float32).eval()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return _randomised(architecture(architecture.config_class(**copy.deepcopy(model.settings))).eval())


@torch.no_grad()
def _randomised(model: Any) -> Any:
    """At their initial values, biases are zero and layers barely matter, so many faults would change nothing."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("original0"):  # weight normalisation's gain
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
    return model
