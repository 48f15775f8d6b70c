"""Runs the function of `file.py:function`, which returns a module and perhaps its samples and its dynamic axes."""

import sys
import traceback
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.errors import OnnxproofError, first_line

_MODULE_NAME = "onnxproof_script"  # not the file's own, which may be that of an installed package


def run_function(path: Path, name: str) -> tuple[Any, object, object]:
    """Only in a child process, since the file's folder joins the import path."""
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
