"""Small random multimodal models, and a folder with a processor and a chat template."""

import tokenizers
import transformers as tf
from support.tiny_models import LLAMA, VIT, randomised

IMAGE = 90
TEXT = LLAMA | {"head_dim": 8, "num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2}
TOWER = VIT | {"num_hidden_layers": 1}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    "{{ 'assistant' if add_generation_prompt }}"
)


def idefics3():
    config = tf.Idefics3Config(text_config=TEXT, vision_config=TOWER, image_token_id=IMAGE, pad_token_id=0)
    return randomised(tf.Idefics3ForConditionalGeneration, config)


def gemma3():
    config = tf.Gemma3Config(text_config=TEXT, vision_config=TOWER, image_token_index=IMAGE, mm_tokens_per_image=4)
    return randomised(tf.Gemma3ForConditionalGeneration, config)


def qwen3_vl():
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    tower = {"depth": 1, "hidden_size": 32, "out_hidden_size": 32, "intermediate_size": 48, "num_heads": 4}
    tower |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = tf.Qwen3VLConfig(text_config=TEXT | {"rope_parameters": rotary}, vision_config=tower, image_token_id=IMAGE)
    return randomised(tf.Qwen3VLForConditionalGeneration, config)


def voxtral():
    tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"num_mel_bins": 8, "max_source_positions": 12}
    config = tf.VoxtralConfig(text_config=TEXT, audio_config=tower, audio_token_id=IMAGE)
    return randomised(tf.VoxtralForConditionalGeneration, config)


def save_idefics3(model, folder):
    words = ["<pad>", "<s>", "</s>", "<unk>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    words += "user assistant what is in this picture it a the of and to".split()  # noqa: SIM905
    words += [f"word{index}" for index in range(len(words), IMAGE)] + ["<image>"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = tf.TokenizersBackend(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_TEMPLATE).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
