"""The exporter of Keras models and SavedModels. TensorFlow is imported only in the original's process."""

from pathlib import Path
from typing import Any

from onnxproof.core.report import ExportRecord
from onnxproof.exporters.exporter import Build, Exporter
from onnxproof.exporters.faults import TraceError
from onnxproof.exporters.recipe import Recipe
from onnxproof.processes.messages import reported_as


class TensorFlowExporter(Exporter):
    def build(self, recipe: Recipe, folder: Path) -> Build:
        self._progress("Tracing")
        with reported_as(f"Exporting {self._network.source}", TraceError):
            self._hosts[0].call(_convert, recipe, folder, effort=self._effort)
        axes = tuple(recipe.signature.dynamic_axes)
        return Build(ExportRecord(route="tf2onnx", opset=recipe.opset, dynamic_axes=axes))


def _convert(original: Any, recipe: Recipe, folder: Path) -> None:
    from onnxproof.exporters.tensorflow.conversion import convert

    convert(original, recipe, folder)
