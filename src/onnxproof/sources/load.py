"""Picks the module that loads each library's models. Frameworks are imported here, and only when needed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxproof.core.checkpoint import Checkpoint, Evidence, Framework, Library
from onnxproof.core.errors import MissingExtraError, OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.core.tasks import canonical_task
from onnxproof.sources.loaded_tasks import transformers_task
from onnxproof.sources.original import Original


@dataclass(frozen=True)
class _Source:
    """`module` has `load_checkpoint(checkpoint, options, folder)`, and `adopt_model(model, checkpoint, options)`."""

    module: str
    extra: str = ""
    packages: tuple[str, ...] = ()
    needs_task: bool = False


_SOURCES: dict[tuple[str, str], _Source] = {
    ("transformers", "pt"): _Source("hf.loading", needs_task=True),
    ("transformers", "tf"): _Source("hf.loading", "h5py", ("h5py",), needs_task=True),
    ("keras", "tf"): _Source("tensorflow.loading", "tensorflow", ("tensorflow", "tf2onnx", "h5py")),
    ("tensorflow", "tf"): _Source("tensorflow.loading", "tensorflow", ("tensorflow", "tf2onnx")),
}


@dataclass(frozen=True)
class _Loaded:
    """Model objects that derive from `base_class` of `package`. They are told by name, so nothing is imported."""

    package: str
    base_class: str
    library: Library
    framework: Framework = "pt"
    task_of: Callable[[Any], str | None] = lambda _: None


# The first row that fits wins, so a class comes before those that it derives from.
_LOADED = (
    _Loaded("transformers", "PreTrainedModel", "transformers", task_of=transformers_task),
    _Loaded("keras", "Model", "keras", "tf"),
    _Loaded("tf_keras", "Model", "keras", "tf"),
)  # fmt: skip


def require_loadable(checkpoint: Checkpoint) -> None:
    """Refuse, before any download, what cannot be loaded."""
    if checkpoint.framework == "onnx":
        raise OnnxproofError(
            f"{checkpoint.source} is ONNX already. Give the checkpoint that it was made from, "
            "or check it against another graph with `onnxproof verify`."
        )
    source = _SOURCES.get((checkpoint.library, checkpoint.framework))
    if source is None:
        raise OnnxproofError(
            f"{checkpoint.source} cannot be loaded by {checkpoint.library} from {checkpoint.framework} weights. "
            "Check --framework and --library-name; `onnxproof detect` shows what was found."
        )
    if not all(map(find_spec, source.packages)):
        raise MissingExtraError.of(source.extra, f"{checkpoint.source}, a {checkpoint.library} model,")
    if source.needs_task and checkpoint.task is None:
        raise OnnxproofError(
            f"The task of {checkpoint.source} cannot be inferred. Specify it with --task (task= in Python), "
            "such as --task feature-extraction."
        )


def runs_on_tensorflow(checkpoint: Checkpoint) -> bool:
    """transformers' TensorFlow weights do not: they are read into the PyTorch model."""
    return checkpoint.library in ("keras", "tensorflow")


def load_original(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> Original:
    """Runs in a child process, which is forked afterwards if it holds a PyTorch model."""
    if not runs_on_tensorflow(checkpoint):
        from onnxproof.sources.pytorch.threads import stay_forkable

        stay_forkable()
    original: Original = _module(checkpoint).load_checkpoint(checkpoint, options, folder)
    return original


def _module(checkpoint: Checkpoint) -> ModuleType:
    return import_module(f"{__package__}.{_SOURCES[checkpoint.library, checkpoint.framework].module}")


def detect_loaded(model: object, task: str | None) -> Checkpoint:
    """What a model object is."""
    name = type(model).__name__
    lineage = {(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__}
    kind = next((kind for kind in _LOADED if (kind.package, kind.base_class) in lineage), None)
    if kind is None:
        libraries = ", ".join(dict.fromkeys(kind.package for kind in _LOADED))
        raise OnnxproofError(
            f"Cannot use an object of type {name}. Give a folder, a Hub name or a model of {libraries}."
        )
    given = task not in (None, "auto")
    return Checkpoint(
        source=name,
        framework=kind.framework,
        library=kind.library,
        task=canonical_task(str(task)) if given else kind.task_of(model),
        evidence=(
            Evidence("framework", f"{name} is a {'PyTorch' if kind.framework == 'pt' else 'TensorFlow'} module"),
            Evidence("library", f"{name} is a {kind.base_class} of {kind.package}"),
            Evidence("task", "given by the user" if given else f"from the class {name}"),
        ),
    )


def adopt_loaded(model: object, checkpoint: Checkpoint, options: LoadOptions) -> Original:
    """An original made from the caller's model, which is itself never changed."""
    original: Original = _module(checkpoint).adopt_model(model, checkpoint, options)
    return original
