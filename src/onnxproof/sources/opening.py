"""From what the user named to a source, and from a network to an original that runs in a process of its own."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from pathlib import Path

from onnxproof.cases.given import Given
from onnxproof.core.case import ArraySample
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import scratch_folder
from onnxproof.core.options import LoadOptions, Precision
from onnxproof.core.text import Progress, silent
from onnxproof.detection.detect import detect_checkpoint, plain_file
from onnxproof.detection.fetch import fetch
from onnxproof.graphs.inspection import stored_precision
from onnxproof.processes.hosts import Host, ThisProcess, child_with_head_start, drop_head_start
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import LimitReachedError, reported_as
from onnxproof.runtimes.session import UnsupportedError
from onnxproof.sources.load import adopt_loaded, detect_loaded, load_original, loader_of, require_loadable
from onnxproof.sources.network import ONNX, PYTORCH, Network, Source
from onnxproof.sources.onnx.original import read_original
from onnxproof.sources.original import Description, Original
from onnxproof.sources.readable_folder import readable_folder
from onnxproof.targets.discovery import named_data_files


def detect_model(model: object, options: LoadOptions, progress: Progress = silent) -> Checkpoint:
    if not isinstance(model, str | os.PathLike):
        return detect_loaded(model, options.task)
    return detect_checkpoint(
        model, options.hub, framework=options.framework, library=options.library, task=options.task, progress=progress
    )


def is_plain(model: object) -> bool:
    """Whether it is a plain PyTorch module, whose samples say how it is called."""
    if isinstance(model, str | os.PathLike):
        return plain_file(model) is not None
    return loader_of(detect_loaded(model, None)).users_code


def obtain(model: object, options: LoadOptions, progress: Progress, *, for_export: bool = True) -> Checkpoint:
    """The checkpoint: detected, on this machine, and checked."""
    checkpoint = detect_model(model, options, progress)
    require_loadable(checkpoint, for_export=for_export)
    return fetch(checkpoint, options.hub, progress, named_data_files)


def source_of_model(
    model: object,
    checkpoint: Checkpoint,
    options: LoadOptions,
    given: Given,
    graph_shapes: Mapping[str, tuple[int | str | None, ...]] | None = None,
) -> Source:
    """`given` and the graphs' declared shapes serve an original that does not say by itself what it takes."""
    loader, module = loader_of(checkpoint), options.module
    if loader.users_code and options.shapes:
        flag = next(iter(options.shapes))
        raise OnnxproofError(f"--{flag} does not apply to {checkpoint.source}, whose sizes are its samples'. Drop it.")
    if options.output_names and not loader.users_code:
        raise OnnxproofError(f"--output-names is for plain PyTorch modules. {checkpoint.source} has its own. Drop it.")
    if loader.users_code or loader.backend == ONNX:
        samples = tuple(each for each in given.samples if isinstance(each, ArraySample))
        module = replace(module, file_samples=samples, graph_shapes=graph_shapes or {})
    options = replace(options, module=module, input_shapes=given.shapes)
    return loader.source(Network(model, checkpoint, options, loader.backend, users_code=loader.users_code))


def detected_source(model: object, options: LoadOptions) -> Source:
    """A source that is only named in a report, so nothing is fetched."""
    checkpoint = detect_model(model, options)
    precision_of_original(checkpoint)  # an original that is itself damaged must not turn into a verdict on its copy
    return Source(Network(model, checkpoint, options, PYTORCH))


def precision_of_original(checkpoint: Checkpoint) -> Precision:
    """Only an ONNX original runs in another precision than float32. A damaged one raises, and is no verdict."""
    is_readable_onnx = loader_of(checkpoint).backend == ONNX and checkpoint.folder and checkpoint.weights
    return stored_precision(read_original(checkpoint).graphs).precision if is_readable_onnx else "fp32"


@dataclass
class OpenNetwork:
    """A loaded network. Each job on it gets a process forked from the one that loaded it. `stack` ends them all."""

    network: Network
    scratch: Path
    _loaded: Host[Original]
    _stack: ExitStack

    @property
    def source(self) -> str:
        name = self.network.name
        return f"the {name} of {self.network.checkpoint.source}" if name else self.network.checkpoint.source

    def new_host(self) -> Host[Original]:
        if not self.network.backend.forks:
            return self._loaded
        with reported_as(f"Loading {self.source}"):
            return self._stack.enter_context(self._loaded.clone())

    @cached_property
    def reference(self) -> Host[Original]:
        """The host that runs the cases. Nothing is ever traced or patched in it."""
        return self.new_host()

    @cached_property
    def description(self) -> Description:
        checkpoint = self.network.checkpoint
        with reported_as(f"Running {self.source}"):
            try:
                description: Description = self.reference.call(methodcaller("describe"))
            except UnsupportedError as error:
                raise LimitReachedError(f"The original, {self.source}, cannot be run: {error}", "runtime") from None
        if checkpoint.framework == "tf" and self.network.backend == PYTORCH:
            how = f"converted from {checkpoint.weights[0]}"
            note = f"The reference was the PyTorch model, {how}. TensorFlow itself was not run."
            return replace(description, reference=f"{description.reference}, {how}", notes=(*description.notes, note))
        return description


@contextmanager
def open_network(network: Network) -> Iterator[OpenNetwork]:
    checkpoint, options = network.checkpoint, network.options
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        loaded: Host[Original]
        if isinstance(network.model, str | os.PathLike):
            if network.backend != PYTORCH:
                drop_head_start()
            folder = checkpoint.folder if network.backend == ONNX else readable_folder(checkpoint, scratch)
            effort = Effort(weight_bytes=network.weight_bytes, slow=True)
            loaded = child_with_head_start(load_original, checkpoint, options, folder, effort=effort)
        else:
            loaded = ThisProcess(adopt_loaded(network.model, checkpoint, options))
        yield OpenNetwork(network, scratch, stack.enter_context(loaded), stack)
