"""The task of a model object, told without importing its library."""

from typing import Any

from onnxproof.detection.task import task_of_class


def transformers_task(model: Any) -> str | None:
    # A user's subclass has its own name, and the task of the class that it derives from.
    known = next(base for base in type(model).__mro__ if base.__module__.startswith("transformers"))
    name = type(model).__name__ if "PreTrainedModel" in known.__name__ else known.__name__
    return task_of_class(name, model.config.to_dict())


def timm_task(model: Any) -> str:
    return "feature-extraction" if getattr(model, "num_classes", None) == 0 else "image-classification"


def adapted_task(model: Any) -> str | None:
    base = model.get_base_model()
    is_transformers = any(kind.__module__.startswith("transformers") for kind in type(base).__mro__)
    return transformers_task(base) if is_transformers else None
