"""What a plain PyTorch module needs beyond a checkpoint: its samples go in as options, and come back as cases."""

import os
from collections.abc import Sequence
from dataclasses import replace

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.core.samples import ArraySample
from onnxproof.core.signature import Signature
from onnxproof.detection.detect import plain_file
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.name_map import read_name_map
from onnxproof.sources.load import detect_loaded
from onnxproof.sources.original import Description
from onnxproof.verifier.settings import CheckOptions


def is_plain(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        return plain_file(model) is not None
    return detect_loaded(model, None).library == "torch"


def with_known_inputs(
    load: LoadOptions, checkpoint: Checkpoint, check: CheckOptions, graphs: Sequence[GraphFile] = ()
) -> LoadOptions:
    if checkpoint.library != "torch":
        return load
    if load.shapes:
        raise OnnxproofError(
            f"--{next(iter(load.shapes))} does not apply to {checkpoint.source}, whose sizes are its samples'. Drop it."
        )
    samples = tuple(each for each in check.given.read().samples if isinstance(each, ArraySample))
    meanings = read_name_map(check.run.names, list(graphs)) if graphs else {}
    shapes = {meanings.get(port.name, port.name): port.shape or () for graph in graphs for port in graph.inputs}
    return replace(load, module=replace(load.module, file_samples=samples, graph_shapes=shapes))


def with_samples_as_cases(check: CheckOptions, description: Description, *, one_shape: bool = False) -> CheckOptions:
    if not description.samples:
        return check
    if one_shape and any(case.shapes != description.samples[0].shapes for case in description.samples):
        raise OnnxproofError("The samples differ in shape, and a graph without dynamic axes takes one. Drop either.")

    def complete(options: CheckOptions, signature: Signature) -> CheckOptions:
        options = check.complete(options, signature) if check.complete else options
        return replace(options, cases=(*options.cases, *description.samples))

    return replace(check, complete=complete)
