"""Small random models, built from configs."""

import torch
import transformers as tf

TEXT = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2}
BERT = TEXT | {"max_position_embeddings": 96}
VISION = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2}
VIT = VISION | {"image_size": 32, "patch_size": 8}
TOWER = TEXT | {"max_position_embeddings": 24, "bos_token_id": 97, "eos_token_id": 98, "pad_token_id": 0}
WAV2VEC2 = VISION | {
    "vocab_size": 12,
    "conv_dim": (8, 8, 8),
    "conv_kernel": (10, 8, 8),
    "conv_stride": (5, 8, 8),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 12, "max_position_embeddings": 128, "pad_token_id": 0}
SEQ2SEQ = {
    "vocab_size": 99,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}


def randomised(model_class, config, seed=0):
    """With weights large enough for every layer to matter, and biases and norms that are not at their defaults."""
    torch.manual_seed(seed)
    model = model_class(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and not name.endswith("original0"):
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def _resnet(**more):
    return tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **more)


def _detr():
    sizes = {name: value for name, value in SEQ2SEQ.items() if name != "vocab_size"}
    one_layer = {"encoder_layers": 1, "decoder_layers": 1}
    return tf.DetrConfig(backbone_config=_resnet(out_features=["stage2"]), num_queries=5, **sizes | one_layer)


def _segformer():
    two = {"depths": [1, 1], "sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    return tf.SegformerConfig(
        num_encoder_blocks=2, hidden_sizes=[8, 16], num_attention_heads=[1, 2], decoder_hidden_size=16, **two
    )


def _dpt():
    return tf.DPTConfig(
        **VIT,
        backbone_out_indices=[0, 1],
        neck_hidden_sizes=[8, 16],
        reassemble_factors=[2, 1],
        fusion_hidden_size=16,
    )


def t5_config(**more):
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    return tf.T5Config(**sizes | buckets | {"decoder_start_token_id": 0} | more)


def whisper_config():
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    sizes = {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 40}
    return tf.WhisperConfig(**SEQ2SEQ, **tokens, **sizes, begin_suppress_tokens=None)


_MAKERS = {
    "audio-classification": lambda: (tf.Wav2Vec2ForSequenceClassification, tf.Wav2Vec2Config(**WAV2VEC2)),
    "automatic-speech-recognition": lambda: (tf.Wav2Vec2ForCTC, tf.Wav2Vec2Config(**WAV2VEC2)),
    "depth-estimation": lambda: (tf.DPTForDepthEstimation, _dpt()),
    "feature-extraction": lambda: (tf.BertModel, tf.BertConfig(**BERT)),
    "fill-mask": lambda: (tf.BertForMaskedLM, tf.BertConfig(**BERT)),
    "image-classification": lambda: (tf.ResNetForImageClassification, _resnet(num_labels=5)),
    "image-segmentation": lambda: (tf.SegformerForSemanticSegmentation, _segformer()),
    "multiple-choice": lambda: (tf.BertForMultipleChoice, tf.BertConfig(**BERT)),
    "object-detection": lambda: (tf.DetrForObjectDetection, _detr()),
    "question-answering": lambda: (tf.BertForQuestionAnswering, tf.BertConfig(**BERT)),
    "semantic-segmentation": lambda: (tf.BeitForSemanticSegmentation, _beit()),
    "text-classification": lambda: (tf.BertForSequenceClassification, tf.BertConfig(**BERT, num_labels=3)),
    "text-generation": lambda: (tf.LlamaForCausalLM, tf.LlamaConfig(**LLAMA, tie_word_embeddings=True)),
    "text2text-generation": lambda: (tf.T5ForConditionalGeneration, t5_config()),
    "token-classification": lambda: (tf.RobertaForTokenClassification, tf.RobertaConfig(**BERT, num_labels=4)),
    "zero-shot-image-classification": lambda: (tf.CLIPModel, tf.CLIPConfig(text_config=TOWER, vision_config=VIT)),
    "zero-shot-object-detection": lambda: (
        tf.OwlViTForObjectDetection,
        tf.OwlViTConfig(text_config=TOWER, vision_config=VIT, projection_dim=32),
    ),
}
TINY_TASKS = tuple(_MAKERS)


def _beit():
    return tf.BeitConfig(**VIT | {"num_hidden_layers": 4}, out_indices=[1, 2, 3, 4], pool_scales=[1, 2], num_labels=3)


def tiny_model(task, seed=0):
    return randomised(*_MAKERS[task](), seed)
