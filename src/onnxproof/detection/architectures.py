"""The task that a transformers class serves, from its name and its config."""

import re
from typing import Any

from onnxproof.core.tasks import TASKS

# A head that several tasks can load belongs to the one that lists it first.
_HEADS = {head: name for name, task in TASKS.items() for head in task.heads} | {
    task.heads[0]: name for name, task in TASKS.items() if task.heads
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
    task = next((task for start, task in _HEADS.items() if head.startswith(start)), None)
    if task == "text-classification" and (_AUDIO_TYPES.search(name) or "conv_dim" in config):
        return "audio-classification"
    if task == "object-detection" and (_TEXT_PROMPTED_DETECTORS.search(name) or "text_config" in config):
        return "zero-shot-object-detection"
    return next((real for named, families, real in _WITH_IMAGES if task == named and name.startswith(families)), task)


def _generation_task(name: str, config: dict[str, Any]) -> str:
    """The task of a ForConditionalGeneration class: the parts of its config tell text, images and audio apart."""
    keys = [key for key, value in config.items() if value is not None]
    if any(map(_VISION_KEYS.search, keys)):
        return "image-to-text"
    if _SPEECH_RECOGNISERS.search(name) or any(map(_AUDIO_KEYS.search, keys)):
        return "automatic-speech-recognition"
    return "text2text-generation"
