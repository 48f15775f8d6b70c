"""Settings that depend on each other in ways that field names do not show, or whose default skips the telling part."""

from typing import Any

_TWO_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_CONVNEXT = _TWO_STAGES | {"num_stages": 2}
_RESNET = _TWO_STAGES | {"model_type": "resnet", "embedding_size": 8}
_MIX_TRANSFORMER = _TWO_STAGES | {
    "num_encoder_blocks": 2,
    "num_attention_heads": [1, 2],
    "sr_ratios": [2, 1],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "mlp_ratios": [2, 2],
}
_WAVE = {"conv_dim": [8, 8, 8], "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8]}
_SPARSE = {"first_k_dense_replace": 0}
_ALTERNATING = {"num_hidden_layers": 2}
_HYBRID = _ALTERNATING | {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}

_SIGLIP = {"image_size": 32, "patch_size": 8}
_CLIP = {"vision_config": _SIGLIP | {"num_hidden_layers": 2}}
_THREE_ROWS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_GRID = {"patch_size": 4, "num_position_embeddings": 16}
_DEEPSTACK = {
    "text_config": _THREE_ROWS | _ALTERNATING,
    "vision_config": _GRID | {"depth": 2, "deepstack_visual_indexes": [0]},
}
_MEL = {"num_mel_bins": 16, "intermediate_size": 256}

_MULTIMODAL: dict[str, dict[str, Any]] = {
    "audioflamingo3": {"audio_config": _MEL},
    "aya_vision": {"vision_config": _SIGLIP},
    "cohere2_vision": {"vision_config": _SIGLIP},
    "deepseek_vl": {"vision_config": _SIGLIP},
    "gemma3": {"vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": {"global_head_dim": 32, "use_bidirectional_attention": "vision"},
        "vision_config": {"model_type": "gemma4_vision", "patch_size": 2, "position_embedding_size": 64},
    },
    "glm4v": {
        "text_config": {"rope_parameters": _THREE_ROWS["rope_parameters"] | {"partial_rotary_factor": 1.0}},
        "vision_config": {"patch_size": 4, "image_size": 16},
    },
    "glmasr": {"audio_config": _MEL},
    "idefics2": {"vision_config": _SIGLIP, "perceiver_config": {"resampler_n_latents": 3, "resampler_n_heads": 4}},
    "idefics3": {"vision_config": _SIGLIP},
    "internvl": {"vision_config": _SIGLIP},
    "lfm2_vl": {
        "text_config": _ALTERNATING | {"layer_types": ["conv", "full_attention"]},
        "vision_config": {"patch_size": 4, "num_patches": 16},
    },
    "llava": _CLIP,
    "llava_next": _CLIP | {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]},
    "llava_onevision": {
        "vision_config": _SIGLIP,
        "image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 96]],
        "vision_aspect_ratio": "anyres_max_2",
    },
    "mistral3": {"vision_config": {"patch_size": 4}},
    "paligemma": {"vision_config": _SIGLIP},
    "qwen2_5_vl": {
        "text_config": _THREE_ROWS,
        "vision_config": {"patch_size": 4, "depth": 2, "fullatt_block_indexes": [1], "window_size": 16},
    },
    "qwen2_audio": {"audio_config": {"num_mel_bins": 16}},
    "qwen2_vl": {"text_config": _THREE_ROWS, "vision_config": {"patch_size": 4}},
    "qwen3_5": {"text_config": _HYBRID | _THREE_ROWS | {"partial_rotary_factor": 1.0}, "vision_config": _GRID},
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "smolvlm": {"vision_config": _SIGLIP},
    "vipllava": _CLIP | {"vision_feature_layers": [-2, -1]},
    "voxtral": {"audio_config": _MEL, "audio_token_id": 88},
}

OVERRIDES: dict[str, dict[str, Any]] = _MULTIMODAL | {
    "audio-spectrogram-transformer": {"max_length": 40, "num_mel_bins": 32},
    "bamba": _ALTERNATING | _MAMBA2 | {"attn_layer_indices": [1], "mamba_d_head": 16},
    "convnext": _CONVNEXT,
    "convnextv2": _CONVNEXT,
    "data2vec-audio": _WAVE | {"num_conv_pos_embeddings": 2},
    "data2vec-vision": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "pool_scales": [1, 3]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "deepseek_v3": _SPARSE,
    "depth_anything": {
        "backbone_config": {"num_hidden_layers": 2, "out_indices": [1, 2], "reshape_hidden_states": False},
        "neck_hidden_sizes": [8, 16],
        "reassemble_factors": [2, 1],
    },
    "detr": {"backbone_config": _RESNET | {"out_features": ["stage2"]}},
    "dinov3_convnext": _TWO_STAGES,
    "efficientnet": {
        "width_coefficient": 0.25,
        "depth_coefficient": 1.0,
        "hidden_dim": 320,
        "in_channels": [32, 16],
        "out_channels": [16, 24],
        "kernel_sizes": [3, 5],
        "strides": [1, 2],
        "num_block_repeats": [1, 1],
        "expand_ratios": [1, 6],
    },
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32, "position_embedding_type": "rotary"},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64, "mamba_d_head": 8},
    "gemma4_text": {"global_head_dim": 32},
    "glm4_moe": _SPARSE,
    "glpn": _MIX_TRANSFORMER,
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": _HYBRID | _MAMBA2 | {"mamba_d_head": 16},
    "hubert": _WAVE,
    "jamba": _ALTERNATING | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4},
    "kimi_linear": _HYBRID | {"mlp_layer_types": ["dense", "sparse"], "linear_num_heads": 4},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8, "input_size": 32},
    "lfm2": _ALTERNATING | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": _ALTERNATING | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 16},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32]},
    "mpnet": {"relative_attention_num_buckets": 32},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "mamba_num_heads": 8,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
    "poolformer": _TWO_STAGES | {"num_encoder_blocks": 2},
    "regnet": _TWO_STAGES | {"groups_width": 8},
    "resnet": _TWO_STAGES,
    "rt_detr": {
        "backbone_config": _TWO_STAGES | {"out_indices": [1, 2]},
        "encoder_in_channels": [16, 32],
        "decoder_in_channels": [64, 64],
        "feat_strides": [4, 8],
        "encode_proj_layers": [1],
        "num_feature_levels": 2,
    },
    "sam": {
        "vision_config": {"num_hidden_layers": 2, "global_attn_indexes": [1], "window_size": 3, "num_pos_feats": 32},
        "mask_decoder_config": {"iou_head_hidden_dim": 16},
    },
    "segformer": _MIX_TRANSFORMER,
    "speech_to_text": {"conv_channels": 32},
    "squeezebert": {"intermediate_size": 64},
    "swin": {"depths": [2, 1], "num_heads": [2, 4], "embed_dim": 16, "window_size": 4},
    "swin2sr": {"depths": [2], "num_heads": [2], "embed_dim": 16, "window_size": 4, "image_size": 32},
    "switch_transformers": {"decoder_start_token_id": 0},
    "t5": {"decoder_start_token_id": 0},
    "upernet": {
        "backbone_config": _RESNET | {"out_features": ["stage1", "stage2"]},
        "use_auxiliary_head": False,
        "pool_scales": [1, 3],
    },
    "owlv2": {"text_config": {"max_position_embeddings": 64}},
    "vilt": {"max_position_embeddings": 64, "image_size": 64, "patch_size": 16},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "trocr", "is_decoder": True, "add_cross_attention": True},
        "decoder_start_token_id": 2,
    },
    "vitpose": {"backbone_config": {"image_size": [64, 48], "out_indices": [1]}},
    "wav2vec2": _WAVE,
    "wavlm": _WAVE | {"tdnn_dim": [16] * 5, "xvector_output_dim": 16},
    "whisper": {"num_mel_bins": 8, "begin_suppress_tokens": None},
    "yolos": {"image_size": [64, 96]},
    "zamba": {
        "attention_hidden_size": 128,
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "mamba_dt_rank": 4,
    },
    "zamba2": {"num_hidden_layers": 2, "layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "chunk_size": 16},
}
