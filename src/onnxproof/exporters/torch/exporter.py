"""The exporter of PyTorch models, which lays weightless graphs out as files with a gap for each weight.

It runs in the parent process, also on a hit in the graph cache, so it does without onnx_ir, which is slow to import.
PyTorch is imported only in the tracers' processes, by the functions with imports of their own.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from importlib import import_module
from math import prod
from pathlib import Path
from typing import Any

import onnx

from onnxproof.core import graph_names as names
from onnxproof.core import wire
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import ExportRecord
from onnxproof.core.text import Progress
from onnxproof.exporters.exporter import Build, Exporter
from onnxproof.exporters.faults import Fault, TraceError
from onnxproof.exporters.recipe import TRANSPOSED, Gap, Piece, Recipe, Traced, TracedPart, Tracing
from onnxproof.exporters.torch.graph_cache import GraphCache
from onnxproof.graphs.program import Program
from onnxproof.processes.hosts import ThisProcess
from onnxproof.processes.messages import WorkError, reported_as
from onnxproof.processes.spool import Spooled
from onnxproof.sources.opening import OpenNetwork
from onnxproof.sources.original import random_weights_error

_ALIGNMENT = 4096  # lets a runtime map a weight instead of reading it
_FILES = {
    "model": (names.MODEL_FILE,),
    "encoder": (names.ENCODER_FILE,),
    "decoder": names.DECODER_FILES,
    "language_model": (names.MERGED_DECODER_FILE,),
    "embedding": (names.EMBEDDING_FILE,),
    **{kind: (file,) for kind, file in names.MEDIA_FILES.items()},
}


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
        tracers = zip(self._hosts, recipe.parts, strict=False)
        tracing = [host.submit(_trace, recipe, part, effort=self._effort) for host, part in tracers]
        with reported_as(f"Exporting {self._network.source}", TraceError):
            wait(tracing)
            try:
                traced = [future.result() for future in tracing]
            except TraceError as error:
                error.args = (f"{self._network.source} cannot be exported: {error}",)
                raise
        self._uncached = [(recipe, part, each) for part, each in zip(recipe.parts, traced, strict=True)]
        return self._write(recipe, traced, folder, from_cache=False)

    def remember(self) -> None:
        if self._cache and (fingerprint := self._fingerprint()):
            for entry in (each for each in self._uncached if each[0].tracing == Tracing()):
                self._cache.put(fingerprint, *entry)

    def run_captured(self, recipe: Recipe, program: Program, case: Case) -> Spooled | None:
        if recipe.parts != ("model",) or recipe.fuse or not _is_one_capture(recipe.tracing):
            return None
        return self._hosts[0].call(_run_captured, recipe, program, case, self._network.scratch, effort=self._effort)

    def mistranslated(self, recipe: Recipe, case: Case) -> Fault | None:
        if recipe.parts == ("model",) and not recipe.signature.decoding and _is_one_capture(recipe.tracing):
            with suppress(WorkError):
                return self._hosts[0].call(_mistranslated, recipe, case, effort=self._effort)
        return None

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
            parts = [ThisProcess(each).call(_files_of, part) for each, part in zip(traced, recipe.parts, strict=True)]
            pieces = (piece for files in parts for file in files.values() for piece in file)
            weights = {name for each in pieces if isinstance(each, Gap) for name in each.weight.split(names.JOINED)}
            weights |= {place[0] for place in map(names.as_part, weights) if place}
            if random := sorted(weights.intersection(self._network.description.unloaded)):
                raise random_weights_error(self._network.source, recipe.signature.task, random)
            writers = zip(self._hosts, parts, strict=False)
            writing = [host.submit(_write_weights, files, folder, effort=self._effort) for host, files in writers]
            wait(writing)
            for future in writing:
                future.result()
        repeated = tuple(stack for each in traced for stack in each.repeated)
        route = "cached_graph" if from_cache else "repeated_layers" if repeated else "full_trace"
        axes, tracer = tuple(recipe.signature.dynamic_axes), recipe.tracing.tracer
        record = ExportRecord(
            route=route,
            repeated=repeated,
            opset=recipe.opset,
            dynamic_axes=axes,
            fusion=traced[0].fusion,
            tracer=tracer,
        )
        pins = {axis: pin for each in traced for axis, pin in each.pins.items()}
        untested = tuple(entry for each in traced for entry in each.untested)
        notes = (*(each.note for each in traced), record.fusion.summary if record.fusion else None)
        return Build(record, tuple(filter(None, notes)), pins, from_cache, untested=untested)


def _is_one_capture(tracing: Tracing) -> bool:
    return tracing.tracer == "export" and len(tracing.sizes) == 1 and not tracing.branches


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


def _mistranslated(original: Any, recipe: Recipe, case: Case) -> Fault | None:
    from onnxproof.exporters.torch.mistranslation import first_mistranslated

    return first_mistranslated(original.for_export(), recipe, case)


def _files_of(traced: Traced, part: TracedPart) -> dict[str, list[Piece]]:
    """By name, the pieces of each graph's file, and of its data file if it needs one."""
    files = {}
    for name, graph in zip(_FILES[part], traced.graphs, strict=False):
        model = onnx.load_from_string(graph)
        weights = [tensor for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL]
        for tensor in weights:
            tensor.ClearField("external_data")
        too_large = len(graph) + sum(len(_gap(tensor)) for tensor in weights) > wire.LARGEST_FILE
        if too_large or os.environ.get("FORCE_ONNX_EXTERNAL_DATA") == "1":
            files[name + names.DATA_SUFFIX] = _data_file(weights, name + names.DATA_SUFFIX)
        files[name] = _graph_file(model)
    return files


def _gap(tensor: onnx.TensorProto) -> Gap:
    size = prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return Gap(tensor.name.removesuffix(TRANSPOSED), tensor.name.endswith(TRANSPOSED), tuple(tensor.dims), size)


def _data_file(weights: list[onnx.TensorProto], location: str) -> list[Piece]:
    """The pieces of a data file. Each large weight gets a note of where it lies."""
    pieces: list[Piece] = []
    end = 0
    for tensor in weights:
        if len(gap := _gap(tensor)) >= wire.SMALLEST_EXTERNAL:
            padding = bytes(-end % _ALIGNMENT)
            for key, value in (("location", location), ("offset", end + len(padding)), ("length", len(gap))):
                tensor.external_data.add(key=key, value=str(value))
            pieces += [padding, gap]
            end += len(padding) + len(gap)
    return pieces


def _graph_file(model: onnx.ModelProto) -> list[Piece]:
    """The pieces of a graph's file. The weights that are in no data file follow the graph, as its last fields."""
    initializers = model.graph.initializer
    weights: list[Piece] = []
    for index in reversed(range(len(initializers))):
        if (tensor := initializers[index]).data_location == tensor.EXTERNAL and not tensor.external_data:
            gap, bare = _gap(tensor), onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            start = bare.SerializeToString() + wire.header(wire.TENSOR_RAW_DATA, len(gap))
            weights[:0] = [wire.header(wire.GRAPH_INITIALIZER, len(start) + len(gap)) + start, gap]
            del initializers[index]
    graph = [model.graph.SerializeToString(), *weights]
    model.ClearField("graph")
    return [model.SerializeToString() + wire.header(wire.MODEL_GRAPH, sum(map(len, graph))), *graph]
