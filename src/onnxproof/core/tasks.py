"""The tasks: their names, their outputs and the transformers classes that serve them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from difflib import get_close_matches
from typing import Literal

from onnxproof.core.errors import OnnxproofError

WITH_PAST = "-with-past"
LANGUAGE_MODEL_ALONE = "--task text-generation-with-past gives its language model alone."
MediaKind = Literal["image", "audio"]


@dataclass(frozen=True)
class TaskSpec:
    """All that is particular to one task. Names in a string are separated by spaces."""

    auto_heads: str  # CausalLM stands for AutoModelForCausalLM; without any, AutoModel serves the task
    output_names: str = "logits"
    _: KW_ONLY
    other_heads: str = ""  # what else may follow "For" in the name of a class that serves it
    unlisted_head: str | None = None  # that of classes which are loaded by name, since no auto class lists them
    companions: tuple[str, ...] = ()  # outputs that some models add, and that are of no use alone
    vital_companions: tuple[str, ...] = ()  # those without which such a model does not serve the task
    per_token: bool = False  # whether outputs have one row per input token, so that padding leaves rows undefined
    # towers: texts and images in batches of their own; queries: likewise, with as many texts for each image;
    # question: one text for each image; points: prompts on each image; choices: several texts in each row.
    inputs: Literal["usual", "towers", "queries", "question", "points", "choices"] = "usual"
    # What generates its text. With "optional", a model that is no encoder-decoder is one graph.
    generator: Literal["decoder", "encoder-decoder", "optional"] | None = None
    media: MediaKind | None = None  # what a decoder gets in the place of some of its tokens
    tower: Literal["image", "text"] | None = None  # the one of two towers that it takes
    pools_last_token: bool = False  # whether its head on a decoder finds each row's end by the padding

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.output_names.split())

    @property
    def auto_classes(self) -> tuple[str, ...]:
        return tuple(f"AutoModelFor{head}" for head in self.auto_heads.split()) or ("AutoModel",)

    @property
    def heads(self) -> list[str]:
        return f"{self.auto_heads} {self.other_heads} {self.unlisted_head or ''}".split()


COMMON_TASKS = {
    "audio-classification": TaskSpec("AudioClassification", other_heads="SpeechClassification"),
    "automatic-speech-recognition": TaskSpec("CTC SpeechSeq2Seq", other_heads="SpeechToText", generator="optional"),
    "depth-estimation": TaskSpec("DepthEstimation", "predicted_depth"),
    "feature-extraction": TaskSpec("", "last_hidden_state", companions=("text_embeds", "image_embeds"), per_token=True),
    "fill-mask": TaskSpec("MaskedLM", per_token=True),
    "image-classification": TaskSpec("ImageClassification"),
    "image-segmentation": TaskSpec(
        "ImageSegmentation SemanticSegmentation UniversalSegmentation",
        other_heads="InstanceSegmentation Segmentation",
        companions=("pred_boxes", "pred_masks"),
        vital_companions=("pred_masks",),
    ),
    "multiple-choice": TaskSpec("MultipleChoice", inputs="choices"),
    "object-detection": TaskSpec("ObjectDetection", "logits pred_boxes"),
    "question-answering": TaskSpec("QuestionAnswering", "start_logits end_logits", per_token=True),
    "semantic-segmentation": TaskSpec("SemanticSegmentation"),
    "text-classification": TaskSpec("SequenceClassification", pools_last_token=True),
    "text-generation": TaskSpec("CausalLM", per_token=True, generator="decoder"),
    "text2text-generation": TaskSpec("Seq2SeqLM", other_heads="TextToText", generator="encoder-decoder"),
    "token-classification": TaskSpec("TokenClassification", per_token=True),
    "zero-shot-image-classification": TaskSpec(
        "ZeroShotImageClassification",
        "logits_per_image logits_per_text text_embeds image_embeds",
        other_heads="ImageTextRetrieval",
        inputs="towers",
    ),
    "zero-shot-object-detection": TaskSpec(
        "ZeroShotObjectDetection", "logits pred_boxes text_embeds image_embeds", inputs="queries"
    ),
}
_FURTHER_TASKS = {
    "audio-frame-classification": TaskSpec("AudioFrameClassification"),
    "audio-text-to-text": TaskSpec("MultimodalLM Seq2SeqLM", per_token=True, generator="decoder", media="audio"),
    "audio-xvector": TaskSpec("AudioXVector", "logits embeddings", other_heads="XVector"),
    "document-question-answering": TaskSpec(
        "DocumentQuestionAnswering", "start_logits end_logits", per_token=True, inputs="question"
    ),
    "image-feature-extraction": TaskSpec("", "image_embeds", tower="image"),
    "image-text-to-text": TaskSpec("ImageTextToText MultimodalLM", per_token=True, generator="decoder", media="image"),
    "image-to-image": TaskSpec("ImageToImage", "reconstruction", other_heads="ImageSuperResolution"),
    "image-to-text": TaskSpec("ImageTextToText", other_heads="Vision2Seq VisionText2Text", generator="encoder-decoder"),
    "keypoint-detection": TaskSpec("PoseEstimation", "heatmaps"),
    "mask-generation": TaskSpec("MaskGeneration", "iou_scores pred_masks", inputs="points"),
    "masked-im": TaskSpec("MaskedImageModeling", "reconstruction"),
    "text-feature-extraction": TaskSpec("", "text_embeds", tower="text"),
    "time-series-forecasting": TaskSpec("TimeSeriesPrediction", "prediction_outputs", unlisted_head="Prediction"),
    "visual-question-answering": TaskSpec("VisualQuestionAnswering", inputs="question"),
}
TASKS = dict(sorted((COMMON_TASKS | _FURTHER_TASKS).items()))
# Diffusion pipelines serve these, and each network of one has outputs of its own.
PIPELINE_TASKS = ("image-to-image", "inpainting", "text-to-image", "unconditional-image-generation")

_TOWER_TASKS = tuple(name for name, task in TASKS.items() if task.tower)
_OTHER_NAMES = {
    "automatic-speech-recognition": ("audio-ctc", "speech2seq-lm"),
    "feature-extraction": ("default", "pretraining", "sentence-similarity", *_TOWER_TASKS),
    "fill-mask": ("masked-lm",),
    "image-to-text": ("vision2seq-lm",),
    "text-classification": ("sequence-classification", "zero-shot-classification"),
    "text-generation": ("causal-lm",),
    "text-to-image": ("latent-consistency", "stable-diffusion", "stable-diffusion-xl"),
    "text2text-generation": ("seq2seq-lm", "summarization", "translation"),
}
SYNONYMS = {name: task for task, names in _OTHER_NAMES.items() for name in names}


def asks_for_cache(name: str | None) -> bool:
    return _tidied(name or "").endswith(WITH_PAST)


def _tidied(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def task_for(name: str, config: Mapping[str, object]) -> str:
    """The task that a name stands for with this model. Only one with two towers has a task for each."""
    has_towers = config.get("text_config") and config.get("vision_config")
    return _tidied(name) if has_towers and _tidied(name) in _TOWER_TASKS else canonical_task(name)


def canonical_task(name: str) -> str:
    """The task that a name or synonym stands for, without `-with-past`."""
    bare = _tidied(name).removesuffix(WITH_PAST)
    task = SYNONYMS.get(bare, bare)
    if task in TASKS or task in PIPELINE_TASKS:
        return task
    nearest = get_close_matches(bare, [*TASKS, *PIPELINE_TASKS, *SYNONYMS], n=1)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose one of: {', '.join(TASKS)}."
    raise OnnxproofError(f"Unknown task '{name}'. {advice}")
