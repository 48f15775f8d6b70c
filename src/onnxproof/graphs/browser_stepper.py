"""Runs a program in a browser's page. The feeds are made here, and each call of a graph is made there."""

from pathlib import Path

from onnxproof.core import wire
from onnxproof.core.case import Case
from onnxproof.core.graph_names import LOGITS_TO_KEEP
from onnxproof.core.graph_walk import all_nodes
from onnxproof.core.report import Untested
from onnxproof.graphs.graph_file import external_locations, read_graph
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Stepper
from onnxproof.runtimes.browser.installation import Installation
from onnxproof.runtimes.browser.page import Page, PageSession

# SwiftShader's would fail every rotary embedding, and say nothing of a user's GPU.
_COARSE_IN_SOFTWARE = ("Sin", "Cos")
KEPT_OFF_GPU = Untested(
    what="Sin and Cos on WebGPU", why="a GPU in software gets only four digits of them right, so the CPU ran them"
)


class BrowserStepper(Stepper):
    """Its clock runs only while the page computes."""

    def __init__(self, installation: Installation, backend: str, scratch: Path) -> None:
        super().__init__(self._load)
        self._page = Page(installation, backend, scratch)
        self._loaded: dict[Path, PageSession] = {}

    def open(self, program: Program) -> "BrowserStepper":
        for path in self._loaded.keys() - {graph.path for graph in program.graphs}:
            self._page.unload(self._loaded.pop(path).graph)
        super().open(program)
        self.browser = self._page.record
        return self

    def clock(self) -> float:
        return self._page.seconds

    def _generates(self, case: Case) -> bool:
        """A page cannot ask for more logits than a graph gives by default."""
        counting = (self._loaded[graph.path] for graph in self._program.graphs if LOGITS_TO_KEEP in graph.inputs)
        return super()._generates(case) or any(LOGITS_TO_KEEP not in session.inputs for session in counting)

    def _load(self, path: Path) -> PageSession:
        if wire.is_ort_format(path):
            self._loaded[path] = self._page.load(path)
        else:
            self._loaded[path] = self._page.load(path, external_locations(path), self._too_coarse(path))
        return self._loaded[path]

    def _too_coarse(self, path: Path) -> list[str]:
        if not (self._page.adapter and self._page.adapter.is_software):
            return []
        nodes = all_nodes(read_graph(path).model.graph)
        return [node.name for node in nodes if node.op_type in _COARSE_IN_SOFTWARE and node.name]
