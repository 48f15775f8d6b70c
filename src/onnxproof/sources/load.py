"""Picks the module that loads each library's models. Frameworks are imported here, and only when needed."""

from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint, Evidence
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.core.tasks import canonical_task
from onnxproof.detection.architectures import task_of_class
from onnxproof.sources.original import Original

_SUPPORTED = {("transformers", "pt")}


def require_loadable(checkpoint: Checkpoint) -> None:
    """Refuse, before any download, what cannot be loaded."""
    if checkpoint.framework == "onnx":
        raise OnnxproofError(
            f"{checkpoint.source} is ONNX already. Give the checkpoint that it was made from, "
            "or check it against another graph with `onnxproof verify`."
        )
    if (checkpoint.library, checkpoint.framework) not in _SUPPORTED:
        hint = " Give --library-name transformers for its bare network." * (
            checkpoint.library == "sentence_transformers"
        )
        raise OnnxproofError(
            f"{checkpoint.source} is a {checkpoint.library} model with {checkpoint.framework} weights. "
            f"onnxproof loads transformers models with PyTorch weights.{hint}"
        )
    if checkpoint.task is None:
        raise OnnxproofError(
            f"The task of {checkpoint.source} cannot be inferred. Specify it with --task (task= in Python), "
            "such as --task feature-extraction."
        )


def load_original(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> Original:
    """Runs in a child process, which is forked afterwards."""
    from onnxproof.sources.pytorch.threads import stay_forkable

    stay_forkable()
    from onnxproof.sources.hf.loading import load_checkpoint

    return load_checkpoint(checkpoint, options, folder)


def detect_loaded(model: object, task: str | None) -> Checkpoint:
    """What a model object is."""
    name = type(model).__name__
    if not any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__):
        raise OnnxproofError(f"Cannot use an object of type {name}. Give a transformers model, a folder or a Hub name.")
    config = getattr(model, "config").to_dict()  # noqa: B009
    # A user's subclass has its own name, and the task of the class that it derives from.
    known = next(base for base in type(model).__mro__ if base.__module__.startswith("transformers"))
    inferred = task_of_class(name if "PreTrainedModel" in known.__name__ else known.__name__, config)
    given = task not in (None, "auto")
    return Checkpoint(
        source=name,
        framework="pt",
        library="transformers",
        task=canonical_task(str(task)) if given else inferred,
        evidence=(
            Evidence("framework", f"{name} is a PyTorch module"),
            Evidence("library", f"{name} is a PreTrainedModel"),
            Evidence("task", "given by the user" if given else f"from the class {name}"),
        ),
    )


def adopt_loaded(model: object, checkpoint: Checkpoint, options: LoadOptions) -> Original:
    """An original made from the caller's model, which is itself never changed."""
    from onnxproof.sources.hf.loading import adopt_model

    return adopt_model(model, checkpoint, options)
