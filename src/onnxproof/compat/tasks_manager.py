"""`TasksManager`: the framework, library and task of a name, an object or a class, and loading by task."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Checkpoint, HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.core.text import silent
from onnxproof.detection.detect import detect_checkpoint, detect_framework, detect_library, locate
from onnxproof.detection.fetch import fetch
from onnxproof.detection.library import canonical_framework, canonical_library
from onnxproof.detection.task import task_of, task_of_class
from onnxproof.sources.load import require_loadable
from onnxproof.sources.readable_folder import readable_folder

# The most specific first: nearly all of these derive from a torch module too.
_LIBRARIES = ("sentence_transformers", "diffusers", "transformers", "timm", "keras", "tensorflow", "torch")


class TasksManager:
    """Finds a model's framework, library and task."""

    @classmethod
    def determine_framework(
        cls,
        model_name_or_path: object,
        subfolder: str = "",
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        *,
        framework: str | None = None,
    ) -> str:
        """One of "pt", "tf" and "onnx".

        Args:
            model_name_or_path: A Hub name, a path, a loaded model or a model class.
            subfolder: Where the model is in the repository or folder.
            revision: A branch, tag or commit on the Hub.
            cache_dir: Where to keep Hub downloads.
            token: A Hub token. Else HF_TOKEN or the stored login.
            framework: The answer, if you know it. The model is then not looked at.
        """
        if isinstance(model_name_or_path, str | os.PathLike):
            hub = HubOptions(revision, subfolder, cache_dir, token)
            return detect_framework(model_name_or_path, hub, framework=framework)
        if framework:
            return canonical_framework(framework)
        _library_of_object(model_name_or_path)  # refuses what is no model
        packages = _packages(model_name_or_path)
        return "tf" if packages & {"keras", "tensorflow"} and "torch" not in packages else "pt"

    @classmethod
    def infer_library_from_model(
        cls,
        model: object,
        subfolder: str = "",
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
    ) -> str:
        """The library that loads the model, such as "transformers" or "timm".

        Args:
            model: A Hub name, a path, a loaded model or a model class.
            subfolder: Where the model is in the repository or folder.
            revision: A branch, tag or commit on the Hub.
            cache_dir: Where to keep Hub downloads.
            token: A Hub token. Else HF_TOKEN or the stored login.
        """
        if isinstance(model, str | os.PathLike):
            return detect_library(model, HubOptions(revision, subfolder, cache_dir, token))
        return _library_of_object(model)

    @classmethod
    def infer_task_from_model(
        cls,
        model: object,
        subfolder: str = "",
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        library_name: str | None = None,
    ) -> str:
        """The canonical task, without `-with-past`.

        Args:
            model: A Hub name, a path, a loaded model or a model class.
            subfolder: Where the model is in the repository or folder.
            revision: A branch, tag or commit on the Hub.
            cache_dir: Where to keep Hub downloads.
            token: A Hub token. Else HF_TOKEN or the stored login.
            library_name: The library of a checkpoint. Detected if not given.
        """
        if isinstance(model, str | os.PathLike):
            hub = HubOptions(revision, subfolder, cache_dir, token)
            library = canonical_library(library_name) if library_name else detect_library(model, hub)
            task, reason = task_of(locate(model, hub), library)
            problem = f"For {os.fspath(model)}, {reason}."
        else:
            task = task_of_object(model)
            name = getattr(model, "__name__", type(model).__name__)
            problem = f"The task of {name} cannot be inferred from its class. Name the task yourself."
        if task is None:
            raise OnnxproofError(problem)
        return task

    @classmethod
    def get_model_from_task(
        cls,
        task: str,
        model_name_or_path: str | os.PathLike[str],
        subfolder: str = "",
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        framework: str | None = None,
        torch_dtype: Any = None,
        device: Any = None,
        library_name: str | None = None,
        **model_kwargs: Any,
    ) -> Any:
        """The checkpoint, loaded with the class that serves a task.

        Args:
            task: Such as "text-classification", or "auto" for the checkpoint's own.
            model_name_or_path: A Hub name or a path.
            subfolder: Where the model is in the repository or folder.
            revision: A branch, tag or commit on the Hub.
            cache_dir: Where to keep Hub downloads.
            token: A Hub token. Else HF_TOKEN or the stored login.
            framework: The framework of the weights. Detected if not given.
            torch_dtype: The type to load the weights in. Default: float32.
            device: Where to move the model.
            library_name: Such as "transformers" or "timm". Detected if not given.
            **model_kwargs: For `from_pretrained`, or for timm's `create_model`. May hold `trust_remote_code`.
        """
        if not isinstance(model_name_or_path, str | os.PathLike):
            raise OnnxproofError(f"Cannot load from a {type(model_name_or_path).__name__}. Give a name or a path.")
        trust = bool(model_kwargs.pop("trust_remote_code", False))
        hub = HubOptions(revision, subfolder, cache_dir, token, trust)
        if framework is None:
            framework = cls.determine_framework(model_name_or_path, subfolder, revision, cache_dir, token)
        checkpoint = detect_checkpoint(model_name_or_path, hub, framework=framework, library=library_name, task=task)
        require_loadable(checkpoint)
        checkpoint = fetch(checkpoint, hub, silent)
        model = _load(checkpoint, hub, torch_dtype, model_kwargs)
        return model if device is None else model.to(device)


def _load(checkpoint: Checkpoint, hub: HubOptions, dtype: Any, model_kwargs: dict[str, Any]) -> Any:
    """A fetched checkpoint as its own library's object."""
    assert checkpoint.folder
    if checkpoint.is_adapter:
        return _cast(_with_adapter(checkpoint, hub, model_kwargs), dtype)
    if checkpoint.library == "sentence_transformers":
        from onnxproof.sources import sentence

        settings = {"dtype": dtype or "float32"} | model_kwargs
        return sentence.load_model(checkpoint, checkpoint.folder, hub.trust_remote_code, **settings)
    if checkpoint.library == "timm":
        from onnxproof.sources import timm_models

        return _cast(timm_models.load_model(checkpoint, checkpoint.folder, **model_kwargs), dtype)
    if (checkpoint.library, checkpoint.framework) != ("transformers", "pt"):
        raise OnnxproofError(
            f"get_model_from_task does not load {checkpoint.library} models from {checkpoint.framework} weights. "
            f"Load {checkpoint.source} with that library, or give its name to onnxproof.export."
        )
    import transformers

    from onnxproof.sources.hf.loading import class_for_task, weights_settings

    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=hub.trust_remote_code)
    model_class = class_for_task(config, str(checkpoint.task), hub.trust_remote_code)
    usual = {"dtype": dtype or "float32"} | weights_settings(checkpoint, model_class, hub.trust_remote_code)
    return model_class.from_pretrained(checkpoint.folder, **usual | model_kwargs)


def _with_adapter(checkpoint: Checkpoint, hub: HubOptions, model_kwargs: dict[str, Any]) -> Any:
    from onnxproof.sources.adapters import load_checkpoint

    if model_kwargs:
        raise OnnxproofError(f"{checkpoint.source} is an adapter, which takes no {', '.join(model_kwargs)}. Drop that.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        original = load_checkpoint(checkpoint, LoadOptions(hub), readable_folder(checkpoint, Path(scratch)))
        original.describe()  # refuses weights that neither the base nor the adapter has
    return original.module if checkpoint.library == "sentence_transformers" else original.adapted


def _cast(model: Any, dtype: Any) -> Any:
    import torch

    if dtype in (None, "auto"):
        return model
    return model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def _library_of_object(model: object) -> str:
    packages = _packages(model)
    if library := next((name for name in _LIBRARIES if name in packages), None):
        return library
    raise OnnxproofError(
        f"{_class_of(model).__name__} is no model of a known library. Give a model, its class, or its name or path."
    )


def task_of_object(model: object) -> str | None:
    """The task of a loaded model or a model class, told by its ancestry."""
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
    """A model's config, or a class's default one. An auto class, or one that is assembled from parts, has none."""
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
