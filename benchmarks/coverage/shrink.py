"""Makes a default config small, by the names of its fields."""

import copy
import dataclasses
import re
from typing import Any

import transformers

_VOCABULARY = 99
_PLACEHOLDERS = {"image": 90, "video": 89, "audio": 88}
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": _VOCABULARY,
    r"(\w+_)?head_dim|d_kv|d_head|hidden_size_per_layer_input|\w+_lora_rank": 16,
    r"rotary_dim": 8,
    r"(\w+_)?(hidden_size|embedding_size)|d_model|n_embd|dim|embed_dim|emb_dim|projection_(dim|size)"
    r"|word_embed_proj_dim|output_channels|(en|de)coder_hidden_dim|true_hidden_size|intra_bottleneck_size": 64,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim)|d_ff|d_inner|n_inner|hidden_dim|mlp_dim": 48,
    r"(\w+_)?(attention_heads|key_value_heads)|n_heads?|num_heads|kv_n_heads|linear_num_\w+_heads": 4,
    r"(\w+_)?num_hidden_layers|depth|n_layers?|num_(\w+coder_)?layers|(en|de)coder_layers": 1,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_top_k|top_k_experts|n_group": 2,
    r"topk_group|num_sparse_\w+_layers": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 64,
    r"original_max_position_embeddings": 32,
    r"sliding_window|local_attention|attention_chunk_size|attention_window|floor_scale": 8,
    r"num_queries|num_detection_tokens|num_conv_pos_embeddings|relative_attention_num_buckets": 8,
    r"relative_attention_max_distance|max_source_positions": 20,
    r"num_conv_pos_embedding_groups": 2,
    r"image_size": 64,
}
_KINDS_OF_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")


def small_config(model_type: str, overrides: dict[str, Any]) -> Any:
    """An override that is a dict goes to the part of that name. With a `model_type`, it chooses the part's kind."""
    kind = transformers.CONFIG_MAPPING[model_type]
    is_only_its_parts = set(kind.sub_configs) == {"encoder", "decoder"} <= set(overrides)
    return _shrunk(None if is_only_its_parts else kind(), kind, copy.deepcopy(overrides))


def _shrunk(default: Any, kind: Any, overrides: dict[str, Any]) -> Any:
    values: dict[str, Any] = {
        field.name: getattr(default, "__dict__", {}).get(field.name) for field in dataclasses.fields(kind)
    }
    settings = {name: small for name, value in values.items() if (small := _small(name, value)) is not None}
    for name in settings:
        heads = values.get(name.replace("key_value", "attention"))
        if "key_value_heads" in name and isinstance(heads, int) and values[name] < heads:
            settings[name] = 2
    settings |= _one_layer_of_each_kind(values)
    for name in kind.sub_configs:
        part, wanted = values.get(name), overrides.pop(name, {})
        if "model_type" in wanted:
            settings[name] = small_config(wanted.pop("model_type"), wanted)
        elif isinstance(part, transformers.PreTrainedConfig):
            settings[name] = _shrunk(part, type(part), wanted)
    return kind(**settings | overrides)


def _small(name: str, value: Any) -> Any:
    if type(value) is int:
        if placeholder := re.fullmatch(r"(image|video|audio)_token_(id|index)", name):
            return _PLACEHOLDERS[placeholder[1]]
        if name.endswith(("token_id", "token_index")):
            return value if value < _VOCABULARY else _VOCABULARY - 1 - value % 7
        return next((min(size, value) for names, size in _SIZES.items() if re.fullmatch(names, name)), None)
    if isinstance(value, dict) and "original_max_position_embeddings" in value:
        return value | {"original_max_position_embeddings": 32, "factor": 2.0}
    if not (isinstance(value, list | tuple) and value and all(type(each) is int for each in value)):
        return None
    if name in ("depths", "num_block_repeats"):
        return [1] * len(value)
    if name in ("hidden_sizes", "neck_hidden_sizes", "conv_dim", "tdnn_dim"):
        return [max(each // 8, 8) for each in value]
    return [_small(name, each) for each in value] if name.endswith("token_id") else None


def _one_layer_of_each_kind(values: dict[str, Any]) -> dict[str, Any]:
    lists = {name: values[name] for name in _KINDS_OF_LAYER if values.get(name)}
    if not lists or "num_hidden_layers" not in values:
        return {}
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=False)))
    kept = list(dict.fromkeys((kinds[0], kinds[-1])))
    return {"num_hidden_layers": len(kept)} | {name: [each[i] for each in kept] for i, name in enumerate(lists)}
