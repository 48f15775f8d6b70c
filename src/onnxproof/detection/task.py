"""Which task a model or a transformers class serves. Its own files decide, so online and offline answers agree."""

import re
from typing import Any

from onnxproof.core.checkpoint import Library
from onnxproof.core.tasks import SYNONYMS, TASKS
from onnxproof.detection.library import sentence_marker
from onnxproof.detection.listing import Listing
from onnxproof.detection.pipelines import pipeline_task

_ADAPTER_TASKS = {
    "CAUSAL_LM": "text-generation",
    "FEATURE_EXTRACTION": "feature-extraction",
    "QUESTION_ANS": "question-answering",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
}
# A head that several tasks can load belongs to the one that lists it first.
_HEADS = {head: name for name, task in TASKS.items() for head in task.heads if not task.media} | {
    task.heads[0]: name for name, task in TASKS.items() if task.heads and not task.media
}
# Classes whose names follow no rule, or mislead.
_CLASSES = {
    "BertGenerationDecoder": "text-generation",
    "EncoderDecoderModel": "text2text-generation",
    "FlaubertWithLMHeadModel": "fill-mask",
    "MarianMTModel": "text2text-generation",
    "SpeechEncoderDecoderModel": "automatic-speech-recognition",
    "T5WithLMHeadModel": "text2text-generation",
    "VisionEncoderDecoderModel": "image-to-text",
}
# Families whose head is named for a task on text, and the task that it serves on images.
_WITH_IMAGES = (
    ("question-answering", ("LayoutLM",), "document-question-answering"),
    ("question-answering", ("Vilt", "Blip"), "visual-question-answering"),
    ("text-generation", ("Git", "Fuyu"), "image-to-text"),
)
_WITHOUT_PLACEHOLDERS = ("BlipFor", "Pix2Struct", "Kosmos2")  # their configs look like a vision-language model's
_TWO_TOWERS = re.compile(r"(?<!x)clip|siglip|^blip(?!2)|align|tips|videoprism", re.IGNORECASE)
_AUDIO_KEYS = re.compile(r"audio|speech|mel_bins|^conv_dim$|^input_feat|^feature_projection_input_dim$")
_VISION_KEYS = re.compile(r"vision|visual|^image_(token|size)|^(vq|vlm)_config$")
_SPEECH_RECOGNISERS = re.compile(r"whisper|speech|asr|moonshine|canary|voxtral", re.IGNORECASE)
_AUDIO_MAKERS = re.compile(
    r"^(Csm|Dia|ClvpModel|VibeVoice|Pop2Piano)For|Musicgen|HiggsAudio|T[tT][sS]|^(Vits|Bark)Model"
)
_AUDIO_TYPES = re.compile(r"wav2vec|wavlm|hubert|sew|unispeech|audio", re.IGNORECASE)
_PROMPTED_SEGMENTERS = re.compile(r"(Sam|Sam2|SamHQ|Sam3Tracker|EdgeTam)Model")
_TEXT_PROMPTED_DETECTORS = re.compile(r"owl|grounding|omdet", re.IGNORECASE)


def task_of(listing: Listing, library: Library) -> tuple[str | None, str]:
    """The canonical task, and the reason; or None, and how to give it."""
    task, reason = _from_files(listing, library)
    if task:
        return task, reason
    # The tag is never more than advice: it is not there offline, and may name a head that the weights lack.
    tagged = SYNONYMS.get(listing.pipeline_tag or "", listing.pipeline_tag)
    hint = f" (the Hub lists it under {tagged})" if tagged in TASKS else ""
    return None, f"the task cannot be inferred: {reason}. Give it with --task{hint}"


def _from_files(listing: Listing, library: Library) -> tuple[str | None, str]:
    if library in ("keras", "tensorflow"):
        return None, "a Keras model or SavedModel does not record one"
    if "model_index.json" in listing.files:
        index = listing.config("model_index.json")
        pipeline = str(index.get("_class_name", ""))
        if task := pipeline_task(pipeline, index):
            return task, f"model_index.json describes a {pipeline or 'pipeline'}"
        return None, f"none fits the pipeline {pipeline}".rstrip()
    config = listing.config()
    if library == "timm" or ("pretrained_cfg" in config and "architectures" not in config):
        if config.get("num_classes") == 0:
            return "feature-extraction", "a timm model with no classes"
        return "image-classification", "a timm model with a classifier"
    if _embeds_sentences(listing):
        # Their config.json often still names the head of the model that they were trained from.
        return "feature-extraction", "a sentence-transformers model gives embeddings"
    kind = str(listing.config("adapter_config.json").get("task_type"))
    if kind in _ADAPTER_TASKS:  # a config.json beside it is often the base's
        return _ADAPTER_TASKS[kind], f"adapter_config.json has the task type {kind}"
    if "config.json" in listing.files:
        return _from_config(config)
    return None, "there is no config.json"


def _embeds_sentences(listing: Listing) -> bool:
    if not sentence_marker(listing):
        return False
    kind = listing.config("config_sentence_transformers.json").get("model_type")
    if kind is None and "modules.json" not in listing.files:
        return _from_config(listing.config())[0] != "text-classification"
    return kind != "CrossEncoder"


def _from_config(config: dict[str, Any]) -> tuple[str | None, str]:
    listed = config.get("architectures")
    classes = [name for name in (listed if isinstance(listed, list) else [listed]) if isinstance(name, str)]
    auto_map = config.get("auto_map")
    custom = {auto: str(code) for auto, code in auto_map.items()} if isinstance(auto_map, dict) else {}
    heads = [auto for auto in custom if auto.startswith("AutoModelFor")]
    for name in classes:
        # Custom classes are named freely, so the auto class that they are registered for says more.
        for auto in heads:
            if custom[auto].endswith(f".{name}") and (task := task_of_class(auto, config)):
                return task, f"config.json maps {auto} to its architecture, {name}"
        if task := task_of_class(name, config):
            return task, f"config.json names the architecture {name}"
    if len(heads) == 1 and (task := task_of_class(heads[0], config)):
        return task, f"config.json has custom code for {heads[0]}"
    if not heads and "AutoModel" in custom:
        return "feature-extraction", "config.json has custom code for AutoModel"
    return None, f"none fits the architecture {classes[0]}" if classes else "config.json names no architecture"


def task_of_class(name: str, config: dict[str, Any]) -> str | None:
    """The task of a class. None for a head that no task serves, which must not pass for a bare model."""
    name = re.sub(r"^(TF|Flax)(?=[A-Z])", "", name)
    if name in _CLASSES:
        return _CLASSES[name]
    if _AUDIO_MAKERS.search(name):
        return None
    if _PROMPTED_SEGMENTERS.fullmatch(name):
        return "mask-generation"
    if name == "XLMWithLMHeadModel":
        return "text-generation" if config.get("causal") else "fill-mask"
    if name.endswith(("LMHeadModel", "WithLMHead")):
        return "text-generation"
    if head := re.search(r"For([A-Z]\w*)$", name):
        return _task_of_head(head[1], name, config)
    if name.endswith("Model") and _TWO_TOWERS.search(name) and not re.search(r"(Text|Vision)Model", name):
        return "zero-shot-image-classification"
    bare = name.endswith(("Model", "Encoder", "Backbone", "Transformer", "WithProjection"))
    return "feature-extraction" if bare else None


def _task_of_head(head: str, name: str, config: dict[str, Any]) -> str | None:
    if head == "ConditionalGeneration":
        return _generation_task(name, config)
    if head == "PreTraining":
        return "feature-extraction"
    if head in ("ImageTextToText", "MultimodalLM", "CausalLM") and (task := multimodal_task(config)):
        return task
    task = next((task for start, task in _HEADS.items() if head.startswith(start)), None)
    if task == "text-classification" and (_AUDIO_TYPES.search(name) or "conv_dim" in config):
        return "audio-classification"
    if task == "object-detection" and (_TEXT_PROMPTED_DETECTORS.search(name) or "text_config" in config):
        return "zero-shot-object-detection"
    return next((real for named, families, real in _WITH_IMAGES if task == named and name.startswith(families)), task)


def task_on_base(adapters: str | None, bases: str | None) -> str | None:
    """PEFT has no task type for a multimodal model, so its adapters name one for text."""
    is_multimodal = bases in TASKS and TASKS[bases].media
    return bases if is_multimodal and adapters in ("text-generation", "text2text-generation") else adapters


def multimodal_task(config: dict[str, Any]) -> str | None:
    """The task of a language model that has a tower for images or audio, and no encoder for text."""
    config = config.get("thinker_config") or config  # the half of an Omni model that reads
    parts = {key for key, value in config.items() if value is not None}
    has_placeholder = any(re.fullmatch(r"(image|audio)_token_(id|index)", key) for key in parts)
    if config.get("is_encoder_decoder") or not (has_placeholder or "text_config" in parts):
        return None
    if "vision_config" in parts:
        return "image-text-to-text"
    return "audio-text-to-text" if parts & {"audio_config", "audio_token_id", "audio_token_index"} else None


def _generation_task(name: str, config: dict[str, Any]) -> str:
    """The task of a ForConditionalGeneration class: the parts of its config tell text, images and audio apart."""
    if not name.startswith(_WITHOUT_PLACEHOLDERS) and (task := multimodal_task(config)):
        return task
    keys = [key for key, value in config.items() if value is not None]
    if any(map(_VISION_KEYS.search, keys)):
        return "image-to-text"
    if _SPEECH_RECOGNISERS.search(name) or any(map(_AUDIO_KEYS.search, keys)):
        return "automatic-speech-recognition"
    return "text2text-generation"
