"""Llama checkpoints of any size with random bfloat16 weights, written without building the model."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

SIZES = {
    "llama-1.1B": {"layers": 22, "hidden": 2048, "feed_forward": 5632, "heads": 32, "kv_heads": 4, "vocabulary": 32000},
    "llama-3B": {"layers": 28, "hidden": 3072, "feed_forward": 8192, "heads": 24, "kv_heads": 8, "vocabulary": 32000},
    "llama-8-layers": {"layers": 8, "hidden": 64, "feed_forward": 128, "heads": 4, "kv_heads": 2, "vocabulary": 500},
    "llama-80-layers": {"layers": 80, "hidden": 64, "feed_forward": 128, "heads": 4, "kv_heads": 2, "vocabulary": 500},
}


def random_llama(name: str, parent: Path) -> Path:
    folder = parent / name
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write(folder, **SIZES[name])
    return folder


def _write(
    folder: Path, layers: int, hidden: int, feed_forward: int, heads: int, kv_heads: int, vocabulary: int
) -> None:
    narrow = hidden // heads * kv_heads
    per_layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (narrow, hidden),
        "self_attn.v_proj": (narrow, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (feed_forward, hidden),
        "mlp.up_proj": (feed_forward, hidden),
        "mlp.down_proj": (hidden, feed_forward),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden), "model.norm": (hidden,)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in per_layer.items()}
    torch.manual_seed(0)
    weights = {
        f"{name}.weight": torch.empty(shape).uniform_(-0.035, 0.035).add_(len(shape) == 1).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": feed_forward,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))
