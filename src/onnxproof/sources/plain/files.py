"""Modules from files: a function's, a program's, TorchScript and a pickled one. Only for a child process."""

import os
import re
import sys
import traceback
import zipfile
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.errors import OnnxproofError, explained, first_line

_MODULE_NAME = "onnxproof_script"  # not the file's own, which may be that of an installed package
_CODE_ENTRIES = ("custom_obj_", "opaque_obj_", "aotinductor")
_USES_FILES = re.compile(rb"\b(?:torch|aten)\.(save|from_file)\(")
_TRUST_ADVICE = "If you trust the file, run again with --trust-remote-code."


def load_torchscript(path: Path, trusted: bool) -> torch.nn.Module:
    """Its code runs in PyTorch's interpreter, which has two operators that reach files."""
    with zipfile.ZipFile(path) as archive:
        sources = (archive.read(name) for name in archive.namelist() if name.endswith(".py") and not trusted)
        if use := next(filter(None, map(_USES_FILES.search, sources)), None):
            raise OnnxproofError(f"{path} has code that uses files (torch.{use[1].decode()}). {_TRUST_ADVICE}")
        if any(b"ops.torchvision." in archive.read(name) for name in archive.namelist() if name.endswith(".py")):
            with explained(f"{path} needs torchvision's operators", "Install torchvision."):
                import_module("torchvision")
    with explained(f"torch {torch.__version__} cannot load {path}", "Save it again with this version."):
        module: torch.nn.Module = torch.jit.load(path, map_location="cpu")
    if not hasattr(module, "forward"):
        raise OnnxproofError(f"{path} has no forward. Return a module that calls it from a function: file.py:function.")
    return module


def load_pickled_module(path: Path, trusted: bool) -> torch.nn.Module:
    if not trusted:
        raise OnnxproofError(f"{path} is a pickled module, and loading it runs its code. {_TRUST_ADVICE}")
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    advice = "Its classes must be importable, and not from __main__. Else load it in a function: file.py:function."
    with explained(f"{path} cannot be unpickled", advice):
        saved = torch.load(path, map_location="cpu", weights_only=False)
    held = (
        {key: each for key, each in saved.items() if isinstance(each, torch.nn.Module)}
        if isinstance(saved, dict)
        else {}
    )
    module = next(iter(held.values())) if len(held) == 1 else saved
    if not isinstance(module, torch.nn.Module):
        problem = (
            f"several modules: {', '.join(map(str, held))}" if held else f"a {type(saved).__name__}, and no module"
        )
        raise OnnxproofError(f"{path} holds {problem}. Return the one to export from a function: file.py:function.")
    return module


def run_function(path: Path, name: str) -> tuple[Any, object, object]:
    """The module, samples and dynamic axes that `file.py:function` returns. Its folder joins the import path."""
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    spec = spec_from_file_location(_MODULE_NAME, path)
    assert spec and spec.loader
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


def load_program(path: Path, trusted: bool) -> torch.export.ExportedProgram:
    """Read a .pt2 file. It restricts unpickling for good."""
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
