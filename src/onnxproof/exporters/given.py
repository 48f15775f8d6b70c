"""The exporter of graphs that exist already: it copies them."""

import shutil
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import ExportRecord
from onnxproof.exporters.exporter import Build, Exporter
from onnxproof.exporters.recipe import Recipe
from onnxproof.graphs.bundle import Bundle


class GivenGraphs(Exporter):
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def build(self, recipe: Recipe, folder: Path) -> Build:
        if len({path.name for path in self._bundle.paths}) < len(self._bundle.paths):
            raise OnnxproofError(
                f"The graphs in {self._bundle.root} share a file name, so they do not fit in one folder. "
                "Export the original with the same flags instead."
            )
        for graph in self._bundle.graphs:
            for path in (graph.path, *graph.data_files):
                target = folder / path.relative_to(graph.path.parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
        return Build(ExportRecord(route="given", opset=self._bundle.opset), is_traced=False)
