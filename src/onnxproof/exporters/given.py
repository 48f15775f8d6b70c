"""The exporter of graphs that exist already: it copies them."""

import shutil
from pathlib import Path

from onnxproof.core.report import ExportRecord
from onnxproof.exporters.exporter import Build, Exporter
from onnxproof.exporters.recipe import Recipe
from onnxproof.graphs.bundle import Bundle


class GivenGraphs(Exporter):
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def build(self, recipe: Recipe, folder: Path) -> Build:
        for graph in self._bundle.graphs:
            for path in (graph.path, *graph.data_files):
                target = folder / path.relative_to(graph.path.parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
        return Build(ExportRecord(route="given", opset=self._bundle.opset), is_traced=False)
