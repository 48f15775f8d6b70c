"""The exporter of PyTorch models. PyTorch is imported only in the tracers' processes, by the functions at the end."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.progress import Progress
from onnxproof.core.report import ExportRecord
from onnxproof.exporters.exporter import Build, Exporter, TraceError
from onnxproof.exporters.recipe import Gap, Piece, Recipe, Traced, TracedPart
from onnxproof.exporters.torch.files import files_of
from onnxproof.exporters.torch.graph_cache import GraphCache
from onnxproof.graphs.program import Program
from onnxproof.processes.hosts import ThisProcess
from onnxproof.processes.messages import reported_as
from onnxproof.processes.spool import Spooled
from onnxproof.sources.opening import OpenNetwork
from onnxproof.sources.original import random_weights_error


class _WriteError(OnnxproofError):
    """A graph does not fit the model's weights."""


class TorchExporter(Exporter):
    """Traces weightless graphs, or takes them from the graph cache, and then writes the weights into them."""

    def __init__(self, network: OpenNetwork, progress: Progress, graph_cache: bool) -> None:
        super().__init__(network, progress, graph_cache)
        self._cache = GraphCache.of_user() if graph_cache else None
        self._preparing = self._hosts[0].submit(_prepare, self._cache and self._cache.knows, effort=self._effort)
        self._uncached: list[tuple[Recipe, TracedPart, Traced]] = []

    def build(self, recipe: Recipe, folder: Path) -> Build:
        while len(self._hosts) < len(recipe.parts):
            self._hosts.append(self._network.new_host())
        self._uncached = []
        if cached := self._cached(recipe):
            with suppress(_WriteError):
                return self._write(recipe, cached, folder, from_cache=True)
        self._progress("Tracing")
        tracing = [
            host.submit(_trace, recipe, part, effort=self._effort)
            for host, part in zip(self._hosts, recipe.parts, strict=False)
        ]
        with reported_as(f"Exporting {self._network.source}", TraceError):
            traced = [future.result() for future in tracing]
        self._uncached = [(recipe, part, each) for part, each in zip(recipe.parts, traced, strict=True)]
        return self._write(recipe, traced, folder, from_cache=False)

    def remember(self) -> None:
        if self._cache and (fingerprint := self._fingerprint()):
            for entry in self._uncached:
                self._cache.put(fingerprint, *entry)

    def run_captured(self, recipe: Recipe, program: Program, case: Case) -> Spooled | None:
        if recipe.parts != ("model",):
            return None
        return self._hosts[0].call(_run_captured, recipe, program, case, self._network.scratch, effort=self._effort)

    def _fingerprint(self) -> str | None:
        with reported_as("Preparing the tracer"):
            return self._preparing.result()

    def _cached(self, recipe: Recipe) -> list[Traced]:
        if not (recipe.graph_cache and self._cache and (fingerprint := self._fingerprint())):
            return []
        found = [traced for part in recipe.parts if (traced := self._cache.get(fingerprint, recipe, part))]
        return found if len(found) == len(recipe.parts) else []

    def _write(self, recipe: Recipe, traced: list[Traced], folder: Path, from_cache: bool) -> Build:
        self._progress("Writing")
        with reported_as(f"Writing the export of {self._network.source}", _WriteError):
            parts = [ThisProcess(each).call(files_of, part) for each, part in zip(traced, recipe.parts, strict=True)]
            pieces = (piece for files in parts for file in files.values() for piece in file)
            weights = {piece.weight for piece in pieces if isinstance(piece, Gap)}
            if random := sorted(weights.intersection(self._network.description.unloaded)):
                raise random_weights_error(self._network.source, recipe.signature.task, random)
            writing = [
                host.submit(_write_weights, files, folder, effort=self._effort)
                for host, files in zip(self._hosts, parts, strict=False)
            ]
            wait(writing)
            for future in writing:
                future.result()
        repeated = tuple(stack for each in traced for stack in each.repeated)
        route = "cached_graph" if from_cache else "repeated_layers" if repeated else "full_trace"
        axes = tuple(recipe.signature.dynamic_axes)
        return Build(
            ExportRecord(route=route, repeated=repeated, opset=recipe.opset, dynamic_axes=axes),
            tuple(each.note for each in traced if each.note),
            {axis: place for each in traced for axis, place in each.loops.items()},
            from_cache,
        )


def _prepare(original: Any, is_cached: Callable[[str], bool] | None) -> str | None:
    """Pay for the tracer's imports while the reference is still working out the signature. Returns the fingerprint."""
    from onnxproof.exporters.torch.fingerprint import fingerprint

    found = fingerprint(original.for_export().module) if is_cached else None
    if not (is_cached and found and is_cached(found)):
        import_module("onnxproof.exporters.torch.tracing")
    return found


def _trace(original: Any, recipe: Recipe, part: TracedPart) -> Traced:
    from onnxproof.exporters.torch.tracing import trace

    return trace(original.for_export(), recipe, part)


def _write_weights(original: Any, files: Mapping[str, Sequence[Piece]], folder: Path) -> None:
    from onnxproof.exporters.torch.weights import write_with_weights

    write_with_weights(original.for_export().module, files, folder)


def _run_captured(original: Any, recipe: Recipe, program: Program, case: Case, spool: Path) -> Spooled | None:
    from onnxproof.exporters.torch.tracing import run_captured

    return run_captured(original.for_export(), recipe, program, case, spool)
