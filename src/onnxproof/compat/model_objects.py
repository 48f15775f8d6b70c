"""The framework, library and task of a loaded model or a model class, told by its ancestry."""

from contextlib import suppress
from typing import Any

from onnxproof.core.checkpoint import Framework, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.architectures import task_of_class

# The most specific first: nearly all of these derive from a torch module too.
_LIBRARIES: tuple[Library, ...] = (
    "sentence_transformers",
    "diffusers",
    "transformers",
    "timm",
    "keras",
    "tensorflow",
    "torch",
)


def library_of_object(model: object) -> Library:
    packages = _packages(model)
    if library := next((name for name in _LIBRARIES if name in packages), None):
        return library
    raise OnnxproofError(
        f"{_class_of(model).__name__} is no model of a known library. Give a model, its class, or its name or path."
    )


def framework_of_object(model: object) -> Framework:
    library_of_object(model)
    packages = _packages(model)
    return "tf" if packages & {"keras", "tensorflow"} and "torch" not in packages else "pt"


def task_of_object(model: object) -> str | None:
    packages = _packages(model)
    if "sentence_transformers" in packages:
        return "text-classification" if _class_of(model).__name__ == "CrossEncoder" else "feature-extraction"
    if "timm" in packages:
        return "feature-extraction" if getattr(model, "num_classes", None) == 0 else "image-classification"
    # A user's subclass has its own name, and the task of the class that it derives from.
    known = next((base for base in _class_of(model).__mro__ if _package(base) == "transformers"), None)
    if known is None:
        return None
    named = _class_of(model) if "PreTrainedModel" in known.__name__ else known
    return None if "PreTrainedModel" in named.__name__ else task_of_class(named.__name__, _settings(model))


def _settings(model: Any) -> dict[str, Any]:
    """A class has only its default config; an auto class, or one that is assembled from parts, has none."""
    with suppress(AttributeError, TypeError, ValueError):
        config = model.config_class() if model is _class_of(model) else model.config
        return dict(config.to_dict())
    return {}


def _class_of(model: object) -> Any:
    return model if isinstance(model, type) else type(model)


def _packages(model: object) -> set[str]:
    return {_package(base) for base in _class_of(model).__mro__}


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
