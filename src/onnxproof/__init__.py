"""Export a model to ONNX and show, with evidence, that the export behaves like the original.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxproof.core.errors import (
    AtolError,
    GraphError,
    InconclusiveError,
    MinimumVersionError,
    NumberOfInputsMatchError,
    NumberOfOutputsMatchError,
    OnnxproofError,
    OutputMatchError,
    ShapeError,
)

if TYPE_CHECKING:
    from onnxproof.comparison.allclose import assert_allclose
    from onnxproof.comparison.compare import Comparison, compare
    from onnxproof.core.checkpoint import Checkpoint
    from onnxproof.core.report import Report
    from onnxproof.workflows.api import detect, export, verify

__all__ = [
    "AtolError",
    "Checkpoint",
    "Comparison",
    "GraphError",
    "InconclusiveError",
    "MinimumVersionError",
    "NumberOfInputsMatchError",
    "NumberOfOutputsMatchError",
    "OnnxproofError",
    "OutputMatchError",
    "Report",
    "ShapeError",
    "assert_allclose",
    "compare",
    "detect",
    "export",
    "verify",
]

# Imported on first use, so that `--help` and `detect` do not wait for NumPy.
_MODULES = {
    "comparison.allclose": ("assert_allclose",),
    "comparison.compare": ("Comparison", "compare"),
    "core.checkpoint": ("Checkpoint",),
    "core.report": ("Report",),
    "workflows.api": ("detect", "export", "verify"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"onnxproof.{module}"), name)
    raise AttributeError(f"module 'onnxproof' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
