"""From what the user named to an original that runs in a process of its own."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import scratch_folder
from onnxproof.core.options import LoadOptions
from onnxproof.core.progress import Progress
from onnxproof.detection.detect import detect_checkpoint
from onnxproof.detection.fetch import fetch
from onnxproof.processes.hosts import Child, Host, ThisProcess, child_with_head_start, drop_head_start
from onnxproof.processes.messages import OutOfMemoryError, WorkError
from onnxproof.sources.load import adopt_loaded, detect_loaded, load_original, require_loadable, runs_on_tensorflow
from onnxproof.sources.onnx.original import OnnxOriginal, read_original
from onnxproof.sources.original import Description, Original, describe
from onnxproof.sources.readable_folder import readable_folder


def detect_model(model: object, options: LoadOptions) -> Checkpoint:
    if not isinstance(model, str | os.PathLike):
        return detect_loaded(model, options.task)
    return detect_checkpoint(
        model, options.hub, framework=options.framework, library=options.library, task=options.task
    )


def obtain(
    model: object,
    options: LoadOptions,
    progress: Progress,
    *,
    onnx_too: bool = False,
    require: Callable[[Checkpoint], None] = lambda checkpoint: None,
) -> Checkpoint:
    """Detected, on this machine, and checked. `require` may refuse it before the download."""
    checkpoint = detect_model(model, options)
    require(checkpoint)
    if not (onnx_too and checkpoint.framework == "onnx"):
        require_loadable(checkpoint)
    return fetch(checkpoint, options.hub, progress)


def detect_unless_invalid(model: object, options: LoadOptions) -> Checkpoint:
    """An ONNX original that is itself damaged must not turn into a verdict on its copy."""
    checkpoint = detect_model(model, options)
    if checkpoint.framework == "onnx" and checkpoint.folder and checkpoint.weights:
        read_original(checkpoint)
    return checkpoint


@dataclass
class OpenOriginal:
    """The model is loaded once, and each stage gets a process forked from that one. All end with the `with` block."""

    checkpoint: Checkpoint
    scratch: Path
    _loaded: Host[Original]
    _stack: ExitStack

    def new_host(self) -> Host[Original]:
        if runs_on_tensorflow(self.checkpoint):  # its threads do not survive a fork, so the stages take turns
            return self._loaded
        with explained(f"Loading {self.checkpoint.source}"):
            return self._stack.enter_context(self._loaded.clone())

    @cached_property
    def reference(self) -> Host[Original]:
        return self.new_host()

    @cached_property
    def description(self) -> Description:
        with explained(f"Running {self.checkpoint.source}"):
            description = self.reference.call(describe)
        if self.checkpoint.framework == "tf" and not runs_on_tensorflow(self.checkpoint):
            how = f"converted from {self.checkpoint.weights[0]}"
            note = f"The reference was the PyTorch model, {how}. TensorFlow itself was not run."
            return replace(description, reference=f"{description.reference}, {how}", notes=(*description.notes, note))
        return description


@contextmanager
def open_original(
    model: object, checkpoint: Checkpoint, options: LoadOptions, shapes: Mapping[str, Sequence[int]] | None = None
) -> Iterator[OpenOriginal]:
    """`shapes` are the user's, by input, for an ONNX original that accepts none that can be guessed."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(scratch_folder()))
        loaded: Host[Original]
        if checkpoint.framework == "onnx":
            loaded = Child(OnnxOriginal, checkpoint, options.shapes, shapes or {})
        elif isinstance(model, str | os.PathLike):
            if runs_on_tensorflow(checkpoint):
                drop_head_start()
            loaded = child_with_head_start(load_original, checkpoint, options, readable_folder(checkpoint, scratch))
        else:
            loaded = ThisProcess(adopt_loaded(model, checkpoint, options))
        yield OpenOriginal(checkpoint, scratch, stack.enter_context(loaded), stack)


@contextmanager
def explained(activity: str, kind: type[OnnxproofError] = OnnxproofError) -> Iterator[None]:
    """Turns what went wrong in a child into one short message."""
    try:
        yield
    except WorkError as error:
        exhausted = isinstance(error, OutOfMemoryError)
        advice = "Use a machine with more memory." if exhausted else "--verbose shows the whole error."
        explanation = kind(f"{activity} failed: {str(error).removeprefix('RuntimeError: ').rstrip('.')}. {advice}")
        explanation.add_note(error.details)
        raise explanation from None
