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
    from onnxproof.api import compress, detect, export, verify
    from onnxproof.comparison.closeness import assert_allclose
    from onnxproof.comparison.compare import Comparison, compare
    from onnxproof.compat.configs import ExporterConfig, OnnxConfig
    from onnxproof.compat.dummy_inputs import DummyInputGenerator, NormalizedConfig
    from onnxproof.compat.tasks_manager import TasksManager
    from onnxproof.compat.validation import validate_model_outputs
    from onnxproof.core.checkpoint import Checkpoint
    from onnxproof.core.report import Report

__all__ = ["Checkpoint", "Comparison", "Report", "assert_allclose", "compare"]
__all__ += ["compress", "detect", "export", "verify"]
# The errors.
__all__ += ["AtolError", "GraphError", "InconclusiveError", "OnnxproofError", "OutputMatchError", "ShapeError"]
__all__ += ["MinimumVersionError", "NumberOfInputsMatchError", "NumberOfOutputsMatchError"]
# For programs written against Optimum.
__all__ += ["DummyInputGenerator", "ExporterConfig", "NormalizedConfig", "OnnxConfig", "TasksManager"]
__all__ += ["validate_model_outputs"]

# Imported on first use, so that `--help` and `detect` do not wait for NumPy.
_MODULES = {
    "api": ("compress", "detect", "export", "verify"),
    "comparison.closeness": ("assert_allclose",),
    "comparison.compare": ("Comparison", "compare"),
    "compat.configs": ("ExporterConfig", "OnnxConfig"),
    "compat.dummy_inputs": ("DummyInputGenerator", "NormalizedConfig"),
    "compat.tasks_manager": ("TasksManager",),
    "compat.validation": ("validate_model_outputs",),
    "core.checkpoint": ("Checkpoint",),
    "core.report": ("Report",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"onnxproof.{module}"), name)
    raise AttributeError(f"module 'onnxproof' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
