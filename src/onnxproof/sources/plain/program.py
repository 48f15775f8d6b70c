"""A program of torch.export as an original. It brings its own sample, axes and ranges."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path

import torch

from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.sources.plain.call import ModuleCall, positional_names
from onnxproof.sources.plain.inputs import InputAxis
from onnxproof.sources.plain.original import Known
from onnxproof.sources.plain.samples import ModuleSamples

LOADING_NOTE = "Loading a .pt2 file can run code, even with its pickles held to tensors. Use only files that you trust."
_CODE_ENTRIES = ("custom_obj_", "opaque_obj_", "aotinductor")
_UNBOUNDED = 1 << 31
_TRUST_ADVICE = "If you trust the file, run again with --trust-remote-code."


def load_program(path: Path, trusted: bool) -> torch.export.ExportedProgram:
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


def program_module(program: torch.export.ExportedProgram, source: str) -> torch.nn.Module:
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
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    module.recompile()
    return module


def example_of(program: torch.export.ExportedProgram, module: torch.nn.Module) -> list[object]:
    if not program.example_inputs:
        return []
    values, keywords = program.example_inputs
    positional = positional_names(module, len(values))
    return [ModuleCall(dict(zip(positional, values, strict=True)) | keywords, positional)]


def program_axes(program: torch.export.ExportedProgram, samples: ModuleSamples, known: Known) -> Known:
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    given = (values.get(str(name)) for name in program.graph_signature.user_inputs)
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    declared: dict[InputAxis, str] = {}
    bounds: dict[InputAxis, tuple[int, int | None]] = {}
    for name, tensor in zip(samples.first, tensors, strict=False):
        for index, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                declared[name, index] = str(size.node.expr)
                if limits := program.range_constraints.get(size.node.expr):
                    # A lower end of 2 is the tracer's own, and the program does not hold inputs to it.
                    least = int(limits.lower) if limits.lower > 2 else 1
                    bounds[name, index] = least, int(limits.upper) if limits.upper < _UNBOUNDED else None
    return replace(known, declared=declared, bounds=bounds)
