"""Traces a unit along each of its paths, with either tracer, and joins them into one graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import onnx
import onnx_ir as ir
import torch

from onnxproof.core.report import Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.exporters.faults import Pin, SourceLine
from onnxproof.exporters.recipe import Recipe
from onnxproof.exporters.torch.own_code import OwnCode
from onnxproof.exporters.torch.paths import Path, Route, all_paths, joined

_MOST_LINES_SHOWN = 4


@dataclass(frozen=True)
class Graph:
    """A weightless graph, and what its trace showed: see `Captured`."""

    model: ir.Model
    bounds: list[int]
    pins: Mapping[str, Pin] = field(default_factory=dict)


@dataclass(frozen=True)
class Branched:
    model: onnx.ModelProto
    bounds: list[int]
    pins: Mapping[str, Pin]
    note: str | None
    untested: tuple[Untested, ...]


def along_all_paths(root: torch.nn.Module, recipe: Recipe, trace: Callable[[Recipe, Route], Graph]) -> Branched:
    bounds: set[int] = set()
    pins: dict[str, Pin] = {}
    paths: list[Path] = []
    checks: list[SourceLine] = []

    def one_path(sized: Recipe, route: Route) -> onnx.ModelProto:
        graph = trace(sized, route)
        bounds.update(graph.bounds)
        pins.update(graph.pins)
        return ir.to_proto(graph.model)

    for sizes in recipe.tracing.sizes:
        at_sizes = partial(one_path, replace(recipe, signature=_traced_at(recipe.signature, sizes)))
        if recipe.tracing.branches:
            found, refusals = all_paths(at_sizes, OwnCode(root))
            paths, checks = paths + found, checks + refusals
        else:
            route = Route()
            paths.append(Path(at_sizes(route), tuple(route.tests)))
    model, kept = joined(paths)
    frozen = [] if recipe.tracing.branches else [test.line for path in paths for test in path.tests if test.on_values]
    sentences = (
        kept and f"The graph has an If node for the branch at {_listed(kept)}.",
        checks and f"The graph lacks the check at {_listed(checks)}, and raises no error there.",
    )
    chosen = [test.line for path in paths for test in path.tests if test.on_values and test.line in kept]
    gaps = (
        (frozen, "the other side of the branch at {}", "the graph always goes as the example did"),
        (chosen, "each side of the branch at {}", "no case is steered, so all may go one way; give --inputs for both"),
    )
    untested = tuple(Untested(what=what.format(_listed(lines)), why=why) for lines, what, why in gaps if lines)
    note = " ".join(str(each) for each in sentences if each) or None
    return Branched(model, sorted(bounds), pins, note, untested)


def _traced_at(signature: Signature, sizes: Mapping[str, int]) -> Signature:
    axes = {name: replace(signature.axes[name], size=size, minimum=size, maximum=size) for name, size in sizes.items()}
    return replace(signature, axes={**signature.axes, **axes})


def _listed(lines: list[SourceLine]) -> str:
    return some_of(list(dict.fromkeys(map(str, lines))), _MOST_LINES_SHOWN)
