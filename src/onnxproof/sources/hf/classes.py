"""Which transformers class serves a task."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

import transformers

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.tasks import TASKS


def class_for_task(config: Any, task: str, trust_remote_code: bool) -> Any:
    remote = getattr(config, "auto_map", None) or {}
    named = (config.architectures or [""])[0]
    # A checkpoint of one half, such as T5EncoderModel, lacks the weights of the whole.
    is_half = named.endswith(("EncoderModel", "VisionModel", "TextModel", "WithProjection"))
    if task == "feature-extraction" and is_half and hasattr(transformers, named) and "AutoModel" not in remote:
        return getattr(transformers, named)
    for name in TASKS[task].auto_classes:
        if (trust_remote_code and name in remote) or config.model_type in _class_names(name):
            return getattr(transformers, name)
    by_name = type(config).__name__.removesuffix("Config") + (TASKS[task].head or "")
    if TASKS[task].head and hasattr(transformers, by_name):
        return getattr(transformers, by_name)
    possible = [other for other in TASKS if any(config.model_type in names for names in _mappings(other))]
    nearest = get_close_matches(task, possible, n=len(possible), cutoff=0) if possible else []
    advice = f"Give --task with one of: {', '.join(nearest)}." if nearest else "It has none for any other task either."
    raise OnnxproofError(f"transformers has no {config.model_type} model for the task {task}. {advice}")


def _mappings(task: str) -> Iterator[dict[str, Any]]:
    return (_class_names(name) for name in TASKS[task].auto_classes)


def _class_names(auto_class: str) -> dict[str, Any]:
    """Model type to class name. The mapping itself would import every model that it is asked about."""
    if not hasattr(transformers, auto_class):  # it came with a later release
        return {}
    names: dict[str, Any] = getattr(transformers, auto_class)._model_mapping._model_mapping
    return names
