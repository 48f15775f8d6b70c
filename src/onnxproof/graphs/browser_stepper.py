"""Runs a program in a browser's page. The feeds are made here, and each call of a graph is made there."""

from pathlib import Path

from onnxproof.core import wire
from onnxproof.core.case import Case
from onnxproof.core.graph_names import LOGITS_TO_KEEP
from onnxproof.graphs.graph_file import external_locations
from onnxproof.graphs.program import Program
from onnxproof.graphs.stepper import Stepper
from onnxproof.runtimes.browser.installation import Installation
from onnxproof.runtimes.browser.page import Page, PageSession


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
        self._loaded[path] = self._page.load(path, () if wire.is_ort_format(path) else external_locations(path))
        return self._loaded[path]
