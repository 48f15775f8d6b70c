"""Picks the module that loads each library's models. Frameworks are imported here, and only when needed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxproof.core.checkpoint import Checkpoint, Evidence, Framework, Library
from onnxproof.core.errors import MissingExtraError, OnnxproofError, not_installed
from onnxproof.core.options import LoadOptions
from onnxproof.core.tasks import TASKS, task_for
from onnxproof.detection.pipelines import pipeline_task
from onnxproof.detection.task import task_of_class
from onnxproof.sources.diffusion.pipeline import PipelineSource
from onnxproof.sources.network import ONNX, PYTORCH, TENSORFLOW, Backend, Source
from onnxproof.sources.original import Original


@dataclass(frozen=True)
class Loader:
    """How one library's models are loaded, and by which `source` they are split into networks.

    `module` has `load_checkpoint(checkpoint, options, folder)`, and `adopt_model(model, checkpoint, options)`.
    """

    module: str
    extra: str = ""
    packages: tuple[str, ...] = ()
    needs_task: bool = False
    backend: Backend = PYTORCH
    source: type[Source] = Source
    users_code: bool = False


_LOADERS: dict[tuple[str, str], Loader] = {
    ("transformers", "pt"): Loader("hf.loading", needs_task=True),
    ("sentence_transformers", "pt"): Loader(
        "sentence", "sentence-transformers", ("sentence_transformers",), needs_task=True
    ),
    ("timm", "pt"): Loader("timm_models", "timm", ("timm",)),
    ("transformers", "tf"): Loader("hf.loading", "h5py", ("h5py",), needs_task=True),
    ("keras", "tf"): Loader("tensorflow.loading", "tensorflow", ("tensorflow", "tf2onnx", "h5py"), backend=TENSORFLOW),
    ("tensorflow", "tf"): Loader("tensorflow.loading", "tensorflow", ("tensorflow", "tf2onnx"), backend=TENSORFLOW),
    ("diffusers", "pt"): Loader("diffusion.loading", "diffusers", ("diffusers",), source=PipelineSource),
    ("torch", "pt"): Loader("plain.original", users_code=True),
}
_ONNX = Loader("onnx.original", backend=ONNX)
_ADAPTERS = Loader("adapters", "peft", ("peft",))


@dataclass(frozen=True)
class _Loaded:
    """Model objects that derive from `base_class` of `package`. They are told by name, so nothing is imported."""

    package: str
    base_class: str
    library: Library
    framework: Framework = "pt"
    task_of: Callable[[Any], str | None] = lambda _: None


def _transformers_task(model: Any) -> str | None:
    # A user's subclass has its own name, and the task of the class that it derives from.
    known = next(base for base in type(model).__mro__ if base.__module__.startswith("transformers"))
    name = type(model).__name__ if "PreTrainedModel" in known.__name__ else known.__name__
    return task_of_class(name, model.config.to_dict())


def _timm_task(model: Any) -> str:
    return "feature-extraction" if getattr(model, "num_classes", None) == 0 else "image-classification"


def _pipeline_task(pipeline: Any) -> str | None:
    return pipeline_task(type(pipeline).__name__, pipeline.config)


def _adapted_task(model: Any) -> str | None:
    base = model.get_base_model()
    is_transformers = any(kind.__module__.startswith("transformers") for kind in type(base).__mro__)
    return _transformers_task(base) if is_transformers else None


_ANY_CLASS = "class"
# The first row that fits wins, so a class comes before those that it derives from.
_LOADED = (
    _Loaded("peft", "PeftModel", "transformers", task_of=_adapted_task),
    _Loaded("sentence_transformers", "CrossEncoder", "sentence_transformers", task_of=lambda _: "text-classification"),
    _Loaded("sentence_transformers", _ANY_CLASS, "sentence_transformers", task_of=lambda _: "feature-extraction"),
    _Loaded("transformers", "PreTrainedModel", "transformers", task_of=_transformers_task),
    _Loaded("timm", _ANY_CLASS, "timm", task_of=_timm_task),
    _Loaded("keras", "Model", "keras", "tf"),
    _Loaded("tf_keras", "Model", "keras", "tf"),
    _Loaded("diffusers", "DiffusionPipeline", "diffusers", task_of=_pipeline_task),
    _Loaded("torch", "ExportedProgram", "torch"),
    _Loaded("torch", "Module", "torch"),
)


def loader_of(checkpoint: Checkpoint) -> Loader:
    loader = _ONNX if checkpoint.framework == "onnx" else _LOADERS.get((checkpoint.library, checkpoint.framework))
    if loader is None:
        raise OnnxproofError(
            f"{checkpoint.source} cannot be loaded by {checkpoint.library} from {checkpoint.framework} weights. "
            "Check --framework and --library-name; `onnxproof detect` shows what was found."
        )
    return loader


def require_loadable(checkpoint: Checkpoint, *, for_export: bool = True) -> None:
    """Refuse, before any download, what cannot be loaded."""
    loader = loader_of(checkpoint)
    if for_export and loader.backend.exporter is None:
        raise OnnxproofError(
            f"{checkpoint.source} is ONNX already. Give the checkpoint that it was made from, "
            "or check it against another graph with `onnxproof verify`."
        )
    if loader.backend == PYTORCH and find_spec("torch") is None:
        raise not_installed("torch")
    if not all(map(find_spec, loader.packages)):
        raise MissingExtraError.of(loader.extra, f"{checkpoint.source}, a {checkpoint.library} model,")
    if checkpoint.is_adapter and not all(map(find_spec, _ADAPTERS.packages)):
        raise MissingExtraError.of(_ADAPTERS.extra, f"{checkpoint.source}, a PEFT adapter,")
    if checkpoint.task not in (None, *TASKS) and not loader.source.has_several_networks:
        raise OnnxproofError(
            f"{checkpoint.task} is a task of diffusion pipelines, and {checkpoint.source} is none. Leave out --task."
        )
    if loader.needs_task and checkpoint.task is None and not checkpoint.is_adapter:  # its base may yet tell
        raise OnnxproofError(
            f"The task of {checkpoint.source} cannot be inferred. Specify it with --task (task= in Python), "
            "such as --task feature-extraction."
        )


def load_original(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> Original:
    """Runs in a child process, which is forked afterwards if it holds a PyTorch model."""
    if loader_of(checkpoint).backend == PYTORCH:
        from onnxproof.sources.pytorch.arithmetic import stay_forkable

        stay_forkable()
    original: Original = _module(checkpoint, checkpoint.is_adapter).load_checkpoint(checkpoint, options, folder)
    return original


def _module(checkpoint: Checkpoint, is_adapter: bool) -> ModuleType:
    loader = _ADAPTERS if is_adapter else loader_of(checkpoint)
    return import_module(f"{__package__}.{loader.module}")


def detect_loaded(model: object, task: str | None) -> Checkpoint:
    """What a model object is."""
    name, lineage = type(model).__name__, _lineage(model)
    kind = next((kind for kind in _LOADED if (kind.package, kind.base_class) in lineage), None)
    if kind is None:
        libraries = ", ".join(dict.fromkeys(kind.package for kind in _LOADED))
        raise OnnxproofError(
            f"Cannot use an object of type {name}. Give a folder, a Hub name or a model of {libraries}."
        )
    given = task not in (None, "auto")
    evidence = (
        Evidence("framework", f"{name} is a {'PyTorch' if kind.framework == 'pt' else 'TensorFlow'} module"),
        Evidence("library", f"{name} is a {kind.base_class} of {kind.package}"),
        Evidence("task", "given by the user" if given else f"from the class {name}"),
    )
    config = vars(getattr(model, "config", kind)) if kind.base_class == "PreTrainedModel" else {}
    task = task_for(str(task), config) if given else kind.task_of(model)
    return Checkpoint(name, kind.framework, kind.library, task, evidence=evidence)


def _lineage(model: object) -> set[tuple[str, str]]:
    bases = type(model).__mro__
    return {(base.__module__.partition(".")[0], name) for base in bases for name in (base.__name__, _ANY_CLASS)}


def adopt_loaded(model: object, checkpoint: Checkpoint, options: LoadOptions) -> Original:
    """An original made from the caller's model, which is itself never changed."""
    is_adapter = ("peft", "PeftModel") in _lineage(model)
    original: Original = _module(checkpoint, is_adapter).adopt_model(model, checkpoint, options)
    return original
