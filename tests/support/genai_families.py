"""Small random checkpoints of the families that onnxruntime-genai knows, with processors that it can stand in for."""

import tokenizers
import transformers as tf
from support.tiny_models import LLAMA, VIT, randomised

_MARKS = {
    "gemma3": ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    "mistral3": ("[IMG_BREAK]", "[IMG]", "[IMG_END]"),
    "qwen": ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
}
_START, _IMAGE, _END, _VIDEO = 3, 4, 5, 6
_TEXT = LLAMA | {
    "vocab_size": 264,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_THREE_ROWS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_QWEN3_TOWER = {"hidden_size": 32, "out_hidden_size": 32, "intermediate_size": 48, "num_position_embeddings": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
_HYBRID |= {f"linear_{key}": size for key, size in (("num_key_heads", 2), ("num_value_heads", 2))}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWENS = {
    "qwen2_vl": ({}, {"embed_dim": 32, "hidden_size": 32}),
    "qwen2_5_vl": ({}, {"hidden_size": 32, "out_hidden_size": 32, "intermediate_size": 48, "window_size": 16}),
    "qwen3_vl": ({}, _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (_EXPERTS, _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (_HYBRID, _QWEN3_TOWER),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, _QWEN3_TOWER),
}
_COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def save_checkpoint(model_type, folder):
    config, processor = {"gemma3": _gemma3, "mistral3": _mistral3}.get(model_type, _qwen)(model_type)
    randomised(tf.AutoModelForImageTextToText.from_config, config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _tokenizer(family, **named):
    special = ["<pad>", "<s>", "</s>", *_MARKS[family], "<|video_pad|>", "<unk>"]
    words = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(special)
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=named, **roles)


def _template(image):
    parts = "{% for part in message.content %}{{ '" + image + "' if part.type == 'image' else part.text }}{% endfor %}"
    return (
        "{% for message in messages %}{{ message.role }}:"
        + parts
        + "{% endfor %}{{ ' you:' if add_generation_prompt }}"
    )


def _gemma3(model_type):
    text = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 300}
    tower = VIT | {"num_hidden_layers": 1, "patch_size": 2}
    ids = {"boi_token_index": _START, "image_token_index": _IMAGE, "eoi_token_index": _END}
    tokenizer = _tokenizer(
        model_type, **dict(zip(("boi_token", "image_token", "eoi_token"), _MARKS[model_type], strict=True))
    )
    images = tf.Gemma3ImageProcessor(size={"height": 32, "width": 32}, **_COLOURS)
    processor = tf.Gemma3Processor(images, tokenizer, chat_template=_template("<start_of_image>"))
    return tf.Gemma3Config(text_config=text, vision_config=tower, **ids), processor


def _mistral3(model_type):
    tower = VIT | {"model_type": "pixtral", "num_hidden_layers": 1, "patch_size": 4, "image_size": 64, "head_dim": 8}
    config = tf.Mistral3Config(
        text_config=_TEXT | {"model_type": "mistral"}, vision_config=tower, image_token_index=_IMAGE
    )
    images = tf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4, **_COLOURS)
    sizes = {"patch_size": 4, "spatial_merge_size": 2}
    return config, tf.PixtralProcessor(images, _tokenizer(model_type), chat_template=_template("[IMG]"), **sizes)


def _qwen(model_type):
    text, tower = _QWENS[model_type]
    ids = {"vision_start_token_id": _START, "image_token_id": _IMAGE, "vision_end_token_id": _END}
    tower = tower | {"depth": 1, "num_heads": 4, "patch_size": 4}
    config = tf.AutoConfig.for_model(
        model_type, text_config=_TEXT | _THREE_ROWS | text, vision_config=tower, video_token_id=_VIDEO, **ids
    )
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 256, "longest_edge": 4096}, patch_size=4, **_COLOURS)
    kind = tf.PROCESSOR_MAPPING[type(config)]
    videos = tf.Qwen2VLVideoProcessor() if model_type.startswith("qwen2") else tf.Qwen3VLVideoProcessor()
    return config, kind(images, _tokenizer("qwen"), videos, chat_template=_template("".join(_MARKS["qwen"])))
