"""What every exporter offers the export workflow, and the stamp that it puts on its graphs."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import onnx

from onnxproof.core import graph_names as names
from onnxproof.core.case import Case
from onnxproof.core.report import ExportRecord, Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import Progress
from onnxproof.exporters.faults import Fault, Pin
from onnxproof.exporters.recipe import Recipe
from onnxproof.graphs.program import Program
from onnxproof.processes.limits import Effort
from onnxproof.processes.spool import Spooled
from onnxproof.sources.opening import OpenNetwork


@dataclass(frozen=True)
class Build:
    """How the graphs were made. `pins` says, by axis, where the model's code ties them to the traced size."""

    record: ExportRecord
    notes: tuple[str, ...] = ()
    pins: Mapping[str, Pin] = field(default_factory=dict)
    from_graph_cache: bool = False
    is_traced: bool = True
    untested: tuple[Untested, ...] = ()


class Exporter(ABC):
    """Makes the float32 graphs of one network. It works in a process of its own, where the reference cannot see it."""

    def __init__(self, network: OpenNetwork, progress: Progress, graph_cache: bool) -> None:
        """Made before the signature is known, so that it can prepare meanwhile."""
        self._network, self._progress = network, progress
        self._hosts = [network.new_host()]
        self._effort = Effort(weight_bytes=network.network.weight_bytes, slow=True)

    @abstractmethod
    def build(self, recipe: Recipe, folder: Path) -> Build:
        """Write the graphs into `folder`. Raises TraceError where another recipe may succeed."""

    def remember(self) -> None:  # noqa: B027
        """The latest build has passed, and may spare a later export its tracing."""

    def run_captured(self, recipe: Recipe, program: Program, case: Case) -> Spooled | None:
        """Run a case through the model as it was captured, before its translation. None if that cannot be done."""
        return None

    def mistranslated(self, recipe: Recipe, case: Case) -> Fault | None:
        """The first operator whose translation differs from it in a case, if one can be found."""
        return None


def stamp(model: onnx.ModelProto, signature: Signature, bounds: list[int]) -> None:
    """Mark a graph as ours, with what was asked of it."""
    model.producer_name, model.producer_version = "onnxproof", version("onnxproof")
    # The oldest that the opset allows, for old runtimes; functions came with 8.
    oldest = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(oldest, 8) if model.functions else oldest
    record = {
        names.DYNAMIC_AXES_KEY: json.dumps(list(signature.dynamic_axes)),
        names.TRACED_BOUNDS_KEY: json.dumps(bounds),
    }
    onnx.helper.set_model_props(model, record | ({names.TASK_KEY: signature.task} if signature.task else {}))
