"""Makes an original of a module, of the function that returns one, or of a saved program."""

import sys
import traceback
from dataclasses import replace
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.options import LoadOptions, ModuleOptions
from onnxproof.detection.detect import plain_file
from onnxproof.sources.plain.inputs import InputAxis
from onnxproof.sources.plain.original import Known, PlainOriginal
from onnxproof.sources.plain.program import LOADING_NOTE, example_of, load_program, program_axes, program_module
from onnxproof.sources.plain.samples import ModuleSamples, as_list, read_samples
from onnxproof.sources.pytorch.module_state import private_copy

_MODULE_NAME = "onnxproof_script"  # not the file's own, which may be that of an installed package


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
    model, samples, axes = _run_function(named.path, named.function)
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


def _samples(module: torch.nn.Module, source: str, given: ModuleOptions, own: list[object]) -> ModuleSamples:
    samples = [*own, *as_list(given.inputs)] or list(given.file_samples)
    if not samples:
        raise OnnxproofError(
            f"{source} does not say what it takes. Give samples of its arguments: inputs= in Python, or arrays "
            "with --inputs, such as a .npz file."
        )
    return read_samples(module, samples)


def _graph_axes(samples: ModuleSamples, given: ModuleOptions) -> dict[InputAxis, str]:
    """The axes that a graph declares dynamic. They are tried at other sizes even where the samples do not vary."""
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


def _run_function(path: Path, name: str) -> tuple[Any, object, object]:
    """The module, samples and dynamic axes that `file.py:function` returns.

    Only for a child process, since the file's folder joins the import path.
    """
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    spec = spec_from_file_location(_MODULE_NAME, path)
    assert spec
    assert spec.loader
    script = sys.modules[_MODULE_NAME] = module_from_spec(spec)
    torch.manual_seed(0)  # so that `verify` meets the same initial weights and samples as `export`
    try:
        spec.loader.exec_module(script)
        found = getattr(script, name, None)
        result = found() if callable(found) and not isinstance(found, torch.nn.Module) else found
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise OnnxproofError(
            f"{path}:{name} raised {type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: "
            f"{first_line(error).rstrip('.')}. It is called without arguments; --verbose shows the whole error."
        ) from error
    if found is None:
        own = [key for key, value in vars(script).items() if getattr(value, "__module__", None) == _MODULE_NAME]
        raise OnnxproofError(f"{path} has no {name}. Name a function that it defines: {', '.join(own) or 'none yet'}.")
    parts = result if isinstance(result, tuple) and 1 <= len(result) <= 3 else (result,)
    if not isinstance(parts[0], torch.nn.Module | torch.export.ExportedProgram):
        raise OnnxproofError(
            f"{path}:{name} returns a {type(parts[0]).__name__}. Return a PyTorch module, (module, samples) "
            "or (module, samples, dynamic_axes)."
        )
    module, samples, axes = (*parts, None, None)[:3]
    return module, samples, axes
