"""Makes an original of a module, of the function that returns one, or of a saved program."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions, ModuleOptions
from onnxproof.detection.plain import plain_file
from onnxproof.sources.plain.axes import Place
from onnxproof.sources.plain.original import Known, PlainOriginal
from onnxproof.sources.plain.program import LOADING_NOTE, example_of, load_program, program_axes, program_module
from onnxproof.sources.plain.samples import Samples, as_list, read_samples
from onnxproof.sources.plain.script import run_function
from onnxproof.sources.pytorch.private_copy import private_copy


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> PlainOriginal:
    named, given = plain_file(checkpoint.source), options.module
    if named is None:
        raise OnnxproofError(
            f"{checkpoint.source} holds weights, and no code that runs them. Write a function that returns the module "
            "with its weights loaded, and give it as file.py:function."
        )
    if named.function is None:
        program = load_program(named.path, options.hub.trust_remote_code)
        return _of_program(program, checkpoint.source, given, (LOADING_NOTE,))
    model, samples, axes = run_function(named.path, named.function)
    inputs = [*as_list(samples), *as_list(given.inputs)]
    given = replace(given, inputs=inputs, dynamic_axes=given.dynamic_axes or axes)
    return adopt_model(model, checkpoint, replace(options, module=given))


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> PlainOriginal:
    given = options.module
    if isinstance(model, torch.export.ExportedProgram):
        return _of_program(model, checkpoint.source, given, ())
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        raise OnnxproofError(f"{checkpoint.source} holds TorchScript. Give the module that it was compiled from.")
    module = private_copy(getattr(model, "_orig_mod", model))  # without the wrapper of torch.compile
    samples = _samples(module, checkpoint.source, given, [])
    reference = f"{type(module).__name__}, in eval mode and float32"
    return PlainOriginal(module, samples, Known(reference, given.dynamic_axes, _graph_axes(samples, given)))


def _of_program(
    program: torch.export.ExportedProgram, source: str, given: ModuleOptions, notes: tuple[str, ...]
) -> PlainOriginal:
    module = program_module(program, source)
    samples = _samples(module, source, given, example_of(program, module))
    known = Known(f"the exported program itself, run by torch {torch.__version__}", given.dynamic_axes, notes=notes)
    return PlainOriginal(module, samples, program_axes(program, samples, known))


def _samples(module: torch.nn.Module, source: str, given: ModuleOptions, own: list[object]) -> Samples:
    samples = [*own, *as_list(given.inputs)] or list(given.file_samples)
    if not samples:
        raise OnnxproofError(
            f"{source} does not say what it takes. Give samples of its arguments: inputs= in Python, or arrays "
            "with --inputs, such as a .npz file."
        )
    return read_samples(module, samples)


def _graph_axes(samples: Samples, given: ModuleOptions) -> dict[Place, str]:
    """What a graph declares dynamic must be tried at other sizes, whether or not the samples vary there."""
    shapes, first = dict(given.graph_shapes), samples.first
    if len(shapes) == len(first) == 1:
        shapes = dict(zip(first, shapes.values(), strict=True))
    return {
        (name, index): size or f"{name}_axis_{index}"
        for name, array in first.items()
        if len(shapes.get(name, ())) == array.ndim
        for index, size in enumerate(shapes.get(name, ()))
        if not isinstance(size, int)
    }
