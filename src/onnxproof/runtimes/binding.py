"""Pairs a graph's tensors with the original's, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.report import Finding, Kind
from onnxproof.runtimes.graph_file import GraphFile, Port

# Inputs that clients fill in by themselves where a graph has them.
FILLED_IN = ("attention_mask", "token_type_ids", "position_ids", "cache_position", names.USE_CACHE_BRANCH)


@dataclass(frozen=True)
class BoundGraph:
    """The graph's ports, under the names that the original and the pipelines use."""

    path: Path
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    @property
    def cache_inputs(self) -> list[str]:
        return [name for name in self.inputs if name.startswith(names.PAST + ".")]

    @property
    def cache_outputs(self) -> list[str]:
        return [name for name in self.outputs if name.startswith(names.PRESENT + ".")]


@dataclass(frozen=True)
class Expected:
    """What can be fed to a graph, and what it must and may give."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    optional_outputs: Sequence[str] = ()
    cached: bool = False


def bind(graph: GraphFile, expected: Expected) -> tuple[BoundGraph, list[Finding]]:
    inputs = {port.name: port for port in graph.inputs}
    outputs = {port.name: port for port in graph.outputs}
    findings = []

    def fault(kind: Kind, message: str, output: str | None = None) -> None:
        findings.append(Finding(kind=kind, message=f"{graph.path.name} {message}", output=output))

    def is_cache(name: str) -> bool:
        return expected.cached and name.startswith((names.PAST + ".", names.PRESENT + "."))

    if extra := [name for name in inputs if name not in (*expected.inputs, *FILLED_IN) and not is_cache(name)]:
        fault("input_count", f"needs {_listed(extra)}, which the original does not take ({_listed(expected.inputs)}).")
    if missing := [name for name in expected.outputs if name not in outputs]:
        kind: Kind = "output_count" if len(outputs) < len(expected.outputs) else "output_mismatch"
        fault(kind, f"lacks the output {_listed(missing)}. It gives {_listed(list(outputs))}.", missing[0])
    elif names.DYNAMIC_AXES_KEY in graph.metadata and list(outputs)[: len(expected.outputs)] != list(expected.outputs):
        fault("output_mismatch", f"gives its outputs in another order than {_listed(expected.outputs)}.")
    wanted = (*expected.outputs, *expected.optional_outputs)
    kept = {name: port for name, port in outputs.items() if name in wanted or is_cache(name)}
    return BoundGraph(graph.path, inputs, kept), findings


def _listed(tensors: Sequence[str]) -> str:
    return ", ".join(tensors[:6]) + (f" and {len(tensors) - 6} more" if len(tensors) > 6 else "")
