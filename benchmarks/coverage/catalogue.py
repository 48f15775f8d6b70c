"""The model types that are tried, each with one task. The list was fixed before the first run: never drop a failure."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Entry:
    """`fused` is for a decoder's second trial, with `--fuse`."""

    model_type: str
    task: str
    fused: bool = False

    @property
    def name(self) -> str:
        return self.model_type + "+fuse" * self.fused


_TYPES = {
    "text-generation": """llama gpt2 mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text
        gemma4_text phi phi3 gpt_oss deepseek_v3 gpt_neox gpt_neo gptj opt bloom falcon mpt gpt_bigcode starcoder2
        stablelm olmo2 olmo3 olmoe granite granitemoe cohere2 smollm3 glm4 glm4_moe llama4_text dbrx ministral3
        apertus exaone4 ernie4_5 nanochat jais2 hyperclovax mellum minimax_m2 internlm3
        mamba mamba2 falcon_mamba jamba bamba zamba zamba2 falcon_h1 granitemoehybrid nemotron_h lfm2 lfm2_moe
        qwen3_5_text qwen3_next olmo_hybrid kimi_linear""",
    "fill-mask": "bert modernbert albert eurobert nomic_bert esm ultrabert longformer",
    "text-classification": "distilbert deberta-v2 xlm-roberta mobilebert squeezebert xlnet",
    "token-classification": "roberta deberta convbert",
    "question-answering": "electra roformer",
    "multiple-choice": "camembert ernie",
    "feature-extraction": "mpnet gte jina_embeddings_v3 dinov2 dinov3_vit dinov3_convnext",
    "text2text-generation": "t5 mt5 bart mbart marian m2m_100 pegasus t5gemma switch_transformers",
    "automatic-speech-recognition": "whisper wav2vec2 hubert moonshine parakeet_ctc speech_to_text",
    "audio-classification": "audio-spectrogram-transformer wav2vec2-bert",
    "image-classification": """vit swin convnext convnextv2 resnet regnet mobilenet_v2 mobilevit efficientnet beit
        poolformer ijepa dinov2_with_registers""",
    "zero-shot-image-classification": "clip siglip chinese_clip metaclip_2",
    "object-detection": "detr yolos rt_detr",
    "zero-shot-object-detection": "owlv2",
    "semantic-segmentation": "segformer upernet",
    "image-segmentation": "data2vec-vision",
    "depth-estimation": "depth_anything glpn",
    "image-to-text": "vision-encoder-decoder",
    "image-text-to-text": """idefics3 smolvlm idefics2 llava llava_next llava_onevision vipllava
        aya_vision cohere2_vision
        deepseek_vl gemma3 gemma4 paligemma qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 glm4v internvl mistral3
        lfm2_vl""",
    "audio-text-to-text": "voxtral qwen2_audio glmasr audioflamingo3",
    "audio-frame-classification": "data2vec-audio",
    "audio-xvector": "wavlm",
    "image-to-image": "swin2sr",
    "masked-im": "deit",
    "document-question-answering": "layoutlm layoutlmv3",
    "visual-question-answering": "vilt",
    "keypoint-detection": "vitpose",
    "mask-generation": "sam",
    "time-series-forecasting": "patchtst patchtsmixer",
}

ENTRIES = tuple(Entry(name, task) for task, names in _TYPES.items() for name in names.split())
FUSED = {entry: replace(entry, fused=True) for entry in ENTRIES if entry.task == "text-generation"}
