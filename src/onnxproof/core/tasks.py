"""The tasks: their names, their outputs and the transformers classes that serve them."""

from dataclasses import dataclass
from difflib import get_close_matches

from onnxproof.core.errors import OnnxproofError

WITH_PAST = "-with-past"


@dataclass(frozen=True)
class Task:
    outputs: tuple[str, ...]
    auto_classes: tuple[str, ...]
    per_token: bool = False  # whether outputs have one row per input token, so that padding leaves rows undefined
    head: str | None = None  # how the names of classes end that serve the task and that no auto class lists


def _task(*auto_suffixes: str, outputs: str = "logits", per_token: bool = False, head: str | None = None) -> Task:
    return Task(tuple(outputs.split()), tuple(f"AutoModel{suffix}" for suffix in auto_suffixes), per_token, head)


COMMON_TASKS: dict[str, Task] = {
    "audio-classification": _task("ForAudioClassification"),
    "automatic-speech-recognition": _task("ForCTC", "ForSpeechSeq2Seq"),
    "depth-estimation": _task("ForDepthEstimation", outputs="predicted_depth"),
    "feature-extraction": _task("", outputs="last_hidden_state", per_token=True),
    "fill-mask": _task("ForMaskedLM", per_token=True),
    "image-classification": _task("ForImageClassification"),
    "image-segmentation": _task("ForImageSegmentation", "ForSemanticSegmentation", "ForUniversalSegmentation"),
    "multiple-choice": _task("ForMultipleChoice"),
    "object-detection": _task("ForObjectDetection", outputs="logits pred_boxes"),
    "question-answering": _task("ForQuestionAnswering", outputs="start_logits end_logits", per_token=True),
    "semantic-segmentation": _task("ForSemanticSegmentation"),
    "text-classification": _task("ForSequenceClassification"),
    "text-generation": _task("ForCausalLM", per_token=True),
    "text2text-generation": _task("ForSeq2SeqLM"),
    "token-classification": _task("ForTokenClassification", per_token=True),
    "zero-shot-image-classification": _task(
        "ForZeroShotImageClassification", outputs="logits_per_image logits_per_text text_embeds image_embeds"
    ),
    "zero-shot-object-detection": _task(
        "ForZeroShotObjectDetection", outputs="logits pred_boxes text_embeds image_embeds"
    ),
}
_FURTHER_TASKS = {
    "audio-frame-classification": _task("ForAudioFrameClassification"),
    "audio-xvector": _task("ForAudioXVector", outputs="logits embeddings"),
    "document-question-answering": _task(
        "ForDocumentQuestionAnswering", outputs="start_logits end_logits", per_token=True
    ),
    "image-to-image": _task("ForImageToImage", outputs="reconstruction"),
    "image-to-text": _task("ForImageTextToText"),
    "keypoint-detection": _task("ForPoseEstimation", outputs="heatmaps"),
    "mask-generation": _task("ForMaskGeneration", outputs="iou_scores pred_masks"),
    "masked-im": _task("ForMaskedImageModeling", outputs="reconstruction"),
    "time-series-forecasting": _task("ForTimeSeriesPrediction", outputs="prediction_outputs", head="ForPrediction"),
    "visual-question-answering": _task("ForVisualQuestionAnswering"),
}
TASKS = dict(sorted((COMMON_TASKS | _FURTHER_TASKS).items()))
# Diffusion pipelines serve these, and each network of one has outputs of its own.
PIPELINE_TASKS = ("image-to-image", "inpainting", "text-to-image", "unconditional-image-generation")

SYNONYMS = {
    "audio-ctc": "automatic-speech-recognition",
    "causal-lm": "text-generation",
    "default": "feature-extraction",
    "image-feature-extraction": "feature-extraction",
    "latent-consistency": "text-to-image",
    "masked-lm": "fill-mask",
    "pretraining": "feature-extraction",
    "sentence-similarity": "feature-extraction",
    "seq2seq-lm": "text2text-generation",
    "sequence-classification": "text-classification",
    "speech2seq-lm": "automatic-speech-recognition",
    "stable-diffusion": "text-to-image",
    "stable-diffusion-xl": "text-to-image",
    "summarization": "text2text-generation",
    "translation": "text2text-generation",
    "vision2seq-lm": "image-to-text",
    "zero-shot-classification": "text-classification",
}


def canonical_task(name: str) -> str:
    """The task that a name or synonym stands for, without `-with-past`."""
    bare = name.strip().lower().replace("_", "-").removesuffix(WITH_PAST)
    task = SYNONYMS.get(bare, bare)
    if task in TASKS or task in PIPELINE_TASKS:
        return task
    nearest = get_close_matches(bare, [*TASKS, *PIPELINE_TASKS, *SYNONYMS], n=1)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose one of: {', '.join(TASKS)}."
    raise OnnxproofError(f"Unknown task '{name}'. {advice}")
