"""`TasksManager`: detection and loading under the specified names."""

import os
from pathlib import Path
from typing import Any

from onnxproof.compat.model_loading import load_for_caller
from onnxproof.compat.model_objects import framework_of_object, library_of_object, task_of_object
from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.progress import silent
from onnxproof.detection.detect import detect_checkpoint, detect_framework, detect_library
from onnxproof.detection.fetch import fetch
from onnxproof.detection.framework import canonical_framework
from onnxproof.detection.library import canonical_library
from onnxproof.detection.locate import locate
from onnxproof.detection.task import task_of
from onnxproof.sources.load import require_loadable


class TasksManager:
    """Finds a model's framework, library and task. A model is a Hub name, a path, a loaded model or a model class."""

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
        """One of "pt", "tf" and "onnx". With `framework` given, the model is not looked at."""
        if isinstance(model_name_or_path, str | os.PathLike):
            hub = HubOptions(revision, subfolder, cache_dir, token)
            return detect_framework(model_name_or_path, hub, framework=framework)
        return canonical_framework(framework) if framework else framework_of_object(model_name_or_path)

    @classmethod
    def infer_library_from_model(
        cls,
        model: object,
        subfolder: str = "",
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
    ) -> str:
        if isinstance(model, str | os.PathLike):
            return detect_library(model, HubOptions(revision, subfolder, cache_dir, token))
        return library_of_object(model)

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
        """The canonical task, without `-with-past`."""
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
        """The checkpoint, loaded with the class that serves `task`, which may be "auto".

        `model_kwargs` go to `from_pretrained`, or to timm's `create_model`. The type is float32 unless `torch_dtype`
        says otherwise.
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
        model = load_for_caller(checkpoint, hub, torch_dtype, model_kwargs)
        return model if device is None else model.to(device)
