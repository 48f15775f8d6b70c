"""Captures a unit, which is a function of flat, named tensors with example inputs, with torch.export."""

import linecache
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch

from onnxproof.cases.build import build_case
from onnxproof.cases.probes import Probe
from onnxproof.core.signature import Signature
from onnxproof.exporters.torch.substitutes.table import substituted
from onnxproof.sources.pytorch import private_api
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, as_tensors

# One entry per dimension: an axis name, a sum of names such as "a + b", or None where the size is fixed.
Axes = tuple[str | None, ...]
ROOT = "root"  # the wrapper's name for the original, with which all captured names begin
Dimension = int | str
_LOOP = re.compile(r"\bfor\b.*\bin range\(")
_TORCH = Path(torch.__file__).parent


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
    `loops` says, by axis, where the model loops over its size.
    """

    program: torch.export.ExportedProgram
    inputs: dict[str, list[Dimension]]
    outputs: dict[str, list[Dimension]]
    bounds: list[int]
    loops: dict[str, str]


@dataclass(frozen=True)
class _Seen:
    """What only the traced call itself can tell."""

    output_names: list[str] = field(default_factory=list)
    loops: dict[str, str] = field(default_factory=dict)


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
        with _noting_loops(sizes, self._seen().loops), substituted():
            outputs = self._unit.forward(inputs)
        self._seen().output_names.extend(outputs)
        return tuple(outputs.values())


def _noting_loops(sizes: Mapping[str, Any], places: dict[str, str]) -> AbstractContextManager[None]:
    """Note in `places` where Python loops over each axis. The graph holds the body as often as the example ran it."""
    symbols = {axis: _expression(size).free_symbols for axis, size in sizes.items()}

    def note(count: torch.SymInt, frame: FrameType) -> None:
        file = Path(frame.f_code.co_filename)
        if not file.is_relative_to(_TORCH) and _LOOP.search(linecache.getline(str(file), frame.f_lineno)):
            for axis in (axis for axis in symbols if symbols[axis] & _expression(count).free_symbols):
                places.setdefault(axis, f"{file.name}, line {frame.f_lineno}")

    return private_api.watching_counts(note)


def capture(root: torch.nn.Module, unit: Unit) -> Captured:
    try:
        program, seen = _export(root, unit, any_size=True)
    except (ValueError, private_api.contradiction_error()):
        # Allowing for sizes of 1 can make the tracer's algebra contradict itself. The verification tries them anyway.
        program, seen = _export(root, unit, any_size=False)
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
    return Captured(program, inputs, outputs, _bounds(program, [size for shape in given for size in shape]), seen.loops)


def _export(root: torch.nn.Module, unit: Unit, any_size: bool) -> tuple[torch.export.ExportedProgram, _Seen]:
    seen = _Seen()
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
