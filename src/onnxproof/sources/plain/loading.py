"""Makes an original of a module, of the function that returns one, or of a saved program."""

import os
import sys
import traceback
import zipfile
from dataclasses import replace
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.options import LoadOptions, ModuleOptions
from onnxproof.detection.detect import plain_file
from onnxproof.sources.plain.call import ModuleCall, positional_names
from onnxproof.sources.plain.original import Known, PlainOriginal
from onnxproof.sources.plain.samples import InputAxis, ModuleSamples, as_list, read_samples
from onnxproof.sources.pytorch.module_state import private_copy
from onnxproof.sources.pytorch.private_api import TYPE_CHECK, aten, expression_of

_MODULE_NAME = "onnxproof_script"  # not the file's own, which may be that of an installed package
_LOADING_NOTE = (
    "Loading a .pt2 file can run code, even with its pickles held to tensors. Use only files that you trust."
)
_CODE_ENTRIES = ("custom_obj_", "opaque_obj_", "aotinductor")
_UNBOUNDED = 1 << 31
_TRUST_ADVICE = "If you trust the file, run again with --trust-remote-code."


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> PlainOriginal:
    named, given = plain_file(checkpoint.source), options.module
    if named is None:
        raise OnnxproofError(
            f"{checkpoint.source} holds weights, and no code that runs them. Write a function that returns the module "
            "with its weights loaded, and give it as file.py:function."
        )
    if named.function is None:
        program = _load_program(named.path, options.hub.trust_remote_code)
        return _of_program(program, checkpoint.source, given, (_LOADING_NOTE,))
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
    module = _program_module(program, source)
    samples = _samples(module, source, given, _example_of(program, module))
    known = Known(f"the exported program itself, run by torch {torch.__version__}", given.dynamic_axes, notes=notes)
    return PlainOriginal(module, samples, _program_axes(program, samples, known))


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


def _load_program(path: Path, trusted: bool) -> torch.export.ExportedProgram:
    """Read a .pt2 file. Only for a child process, since it restricts unpickling for good."""
    if not trusted:
        with zipfile.ZipFile(path) as archive:
            code = [name for name in archive.namelist() if any(kind in name.lower() for kind in _CODE_ENTRIES)]
        if code:
            raise OnnxproofError(f"{path} holds pickled objects or compiled code ({code[0]}). {_TRUST_ADVICE}")
        # The loader has no such option, and this overrides each of its calls.
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except MemoryError:
        raise
    except Exception as error:
        if "weights only load failed" in str(error).lower():
            raise OnnxproofError(f"{path} holds pickles of more than tensors. {_TRUST_ADVICE}") from error
        raise OnnxproofError(
            f"torch {torch.__version__} cannot load {path}: {first_line(error).rstrip('.')}. "
            "Save it again with torch.export.save, using this version."
        ) from error


def _program_module(program: torch.export.ExportedProgram, source: str) -> torch.nn.Module:
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            continue
        if value.device.type != "cpu" or (value.is_floating_point() and value.dtype != torch.float32):
            raise OnnxproofError(
                f"{source} has {node.name} as {value.dtype} on {value.device}, and a program's types are fixed. "
                "Export the module in float32 on the CPU, or give the module itself."
            )
    module: torch.fx.GraphModule = program.module()
    # These compute nothing, and would refuse the float64 run that measures rounding.
    check = aten(TYPE_CHECK)
    for node in [node for node in module.graph.nodes if node.target is check]:
        module.graph.erase_node(node)
    module.recompile()
    return module


def _example_of(program: torch.export.ExportedProgram, module: torch.nn.Module) -> list[object]:
    if not program.example_inputs:
        return []
    values, keywords = program.example_inputs
    positional = positional_names(module, len(values))
    return [ModuleCall(dict(zip(positional, values, strict=True)) | keywords, positional)]


def _program_axes(program: torch.export.ExportedProgram, samples: ModuleSamples, known: Known) -> Known:
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    given = (values.get(str(name)) for name in program.graph_signature.user_inputs)
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    declared: dict[InputAxis, str] = {}
    bounds: dict[InputAxis, tuple[int, int | None]] = {}
    for name, tensor in zip(samples.first, tensors, strict=False):
        for index, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and expression_of(size).free_symbols:
                declared[name, index] = str(expression_of(size))
                if limits := program.range_constraints.get(expression_of(size)):
                    # A lower end of 2 is the tracer's own, and the program does not hold inputs to it.
                    least = int(limits.lower) if limits.lower > 2 else 1
                    bounds[name, index] = least, int(limits.upper) if limits.upper < _UNBOUNDED else None
    return replace(known, declared=declared, bounds=bounds)
