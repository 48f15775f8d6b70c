"""Captures a unit, which is a function of flat, named tensors with example inputs, with torch.export."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from onnxproof.cases.build import build_case
from onnxproof.cases.probes import Probe
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature
from onnxproof.exporters.faults import Pin
from onnxproof.exporters.torch.own_code import ROOT, OwnCode
from onnxproof.exporters.torch.paths import Route
from onnxproof.exporters.torch.substitutes.table import substituted
from onnxproof.exporters.torch.watching import Watcher
from onnxproof.sources.pytorch import private_api
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, as_tensors

# One entry per dimension: an axis name, a sum of names such as "a + b", or None where the size is fixed.
Axes = tuple[str | None, ...]
Dimension = int | str


@dataclass(frozen=True)
class Unit:
    """A function to trace. Outputs in `output_axes` have prescribed axis names; others get theirs from the trace."""

    forward: Callable[[Tensors], Tensors]
    examples: Tensors
    axes: Mapping[str, Axes]
    output_axes: Mapping[str, Axes] = field(default_factory=dict)


def whole_model(original: TorchOriginal, signature: Signature) -> Unit:
    def forward(inputs: Tensors) -> Tensors:
        results = original.forward(inputs)
        return {output.name: results[output.name] for output in signature.outputs}

    return Unit(forward, example_inputs(signature), input_axes(signature))


def example_inputs(signature: Signature) -> Tensors:
    """Inputs to trace with: padded, so that masks matter, and with no dynamic size of 1, which would look fixed."""
    sizes = {name: axis.nearest(2) for name, axis in signature.dynamic_axes.items() if axis.size < 2}
    return as_tensors(build_case(signature, Probe("trace", sizes, "right"), seed=0).inputs)


def input_axes(signature: Signature) -> dict[str, Axes]:
    dynamic: dict[int | str, str] = {name: name for name in signature.dynamic_axes}
    return {spec.name: tuple(map(dynamic.get, spec.shape)) for spec in signature.inputs}


@dataclass(frozen=True)
class Captured:
    """A traced program, with the shapes of its inputs and outputs.

    `bounds` are numbers with which the model compared a size: the graph holds only the branch that was taken.
    `pins` says, by axis, where the model ties the graph to the traced size.
    """

    program: torch.export.ExportedProgram
    inputs: dict[str, list[Dimension]]
    outputs: dict[str, list[Dimension]]
    bounds: list[int]
    pins: dict[str, Pin]


@dataclass(frozen=True)
class _Seen:
    """What only the traced call itself can tell."""

    route: Route | None
    output_names: list[str] = field(default_factory=list)
    pins: dict[str, Pin] = field(default_factory=dict)


class _Wrapper(torch.nn.Module):
    def __init__(self, root: torch.nn.Module, unit: Unit, seen: _Seen) -> None:
        super().__init__()
        self.add_module(ROOT, root)
        self._unit = unit
        self._seen: Callable[[], _Seen] = lambda: seen  # the tracer undoes changes to attributes

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self._unit.examples, tensors, strict=True))
        # One symbol per axis name, from the start: it halves the tracer's algebra, and makes all layers alike.
        pairs = (pair for name, t in inputs.items() for pair in zip(self._unit.axes[name], t.shape, strict=True))
        named = [(axis, size) for axis, size in pairs if axis]
        sizes = dict(reversed(named))
        for axis, size in sorted(named, key=lambda entry: " + " in entry[0]):
            private_api.assume(size == sum(sizes[term] for term in axis.split(" + ")))
        seen = self._seen()
        with Watcher(OwnCode(self.get_submodule(ROOT)), sizes, seen.pins, seen.route).watching(), substituted():
            outputs = self._unit.forward(inputs)
        outputs = outputs | (seen.route.outputs if seen.route else {})
        seen.output_names.extend(outputs)
        return tuple(outputs.values())


def capture(root: torch.nn.Module, unit: Unit, route: Route | None = None) -> Captured:
    """A `route` steers the model's tests, whose conditions then follow its outputs."""
    try:
        program, seen = _export(root, unit, route, any_size=True)
    except (ValueError, private_api.contradiction_error()) as error:
        if isinstance(error, OnnxproofError):
            raise
        # Allowing for sizes of 1 can make the tracer's algebra contradict itself. The verification tries them anyway.
        program, seen = _export(root, unit, route, any_size=False)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    given = [values[str(name)].shape for name in program.graph_signature.user_inputs]
    results = [values[str(name)].shape for name in program.graph_signature.user_outputs]
    inputs: dict[str, list[Dimension]] = {}
    symbols: dict[str, str] = {}
    for name, shape in zip(unit.examples, given, strict=True):
        pairs = list(zip(unit.axes[name], map(_expression, shape), strict=True))
        inputs[name] = [str(axis) if size.free_symbols else int(size) for axis, size in pairs]
        symbols |= {str(size): str(axis) for axis, size in pairs if size.free_symbols and str(size) not in symbols}
    outputs = {
        name: [_dimension(unit, name, index, _expression(size), symbols) for index, size in enumerate(shape)]
        for name, shape in zip(seen.output_names, results, strict=False)
    }
    return Captured(program, inputs, outputs, _bounds(program, [size for shape in given for size in shape]), seen.pins)


def _export(
    root: torch.nn.Module, unit: Unit, route: Route | None, any_size: bool
) -> tuple[torch.export.ExportedProgram, _Seen]:
    seen = _Seen(route)
    if route:
        route.begin()
    varying = ([index for index, axis in enumerate(unit.axes[name]) if axis] for name in unit.examples)
    dynamic = tuple(dict.fromkeys(indices, torch.export.Dim.AUTO) for indices in varying)
    with torch.no_grad(), private_api.allowing_sizes_of_one(any_size):
        program = torch.export.export(
            _Wrapper(root, unit, seen),
            tuple(unit.examples.values()),
            dynamic_shapes=(dynamic,),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    return program, seen


def _expression(size: Any) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else private_api.expression_of(size)


def _dimension(unit: Unit, output: str, index: int, size: Any, symbols: dict[str, str]) -> Dimension:
    """The size, name or formula of an output's axis. Optimum's runtime needs spaces between a formula's terms."""
    if not size.free_symbols:
        return int(size)
    if prescribed := unit.output_axes.get(output):
        return prescribed[index] or f"{output}_axis_{index}"
    if str(size) in symbols:
        return symbols[str(size)]
    terms = re.findall(r"\w+|//|\*\*|\S", str(size))
    if any(term.isidentifier() and term not in symbols for term in terms):
        return f"{output}_axis_{index}"
    return " ".join(symbols.get(term, term) for term in terms)


def _bounds(program: torch.export.ExportedProgram, sizes: list[Any]) -> list[int]:
    traced = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if traced is None:
        return []
    kinds = private_api.remainder_functions() or [sympy.Function]  # a bound too many only costs a few cases
    tests = (test for condition in private_api.conditions_of(traced) for test in condition.atoms(sympy.Rel, *kinds))
    terms = [term for test in tests for term in test.args]
    terms += [end for limits in program.range_constraints.values() for end in (limits.lower, limits.upper)]
    numbers = {abs(int(term)) for term in terms if isinstance(term, sympy.Integer)}
    return sorted(number for number in numbers if 2 < number < 1 << 20)
