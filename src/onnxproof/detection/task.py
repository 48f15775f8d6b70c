"""Which task a model serves. Its own files decide, so that the answer is the same online and offline."""

from typing import Any

from onnxproof.core.checkpoint import Library
from onnxproof.core.tasks import SYNONYMS, TASKS
from onnxproof.detection.architectures import task_of_class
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
