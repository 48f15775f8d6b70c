"""Captures a unit with torch.export."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
import torch.fx.experimental._config
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError
from torch.utils._sympy.functions import Mod, PythonMod

from onnxproof.exporters.torch.loops import noting_loops
from onnxproof.exporters.torch.units import Unit

ROOT = "root"  # the wrapper's name for the original, with which all captured names begin
Dimension = int | str


@dataclass(frozen=True)
class Captured:
    """`bounds` are numbers with which the model compared a size: the graph holds only the branch that was taken.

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
        named = [
            (axis, size)
            for name, t in inputs.items()
            for axis, size in zip(self._unit.axes[name], t.shape, strict=True)
            if axis
        ]
        sizes = dict(reversed(named))
        for axis, size in sorted(named, key=lambda entry: " + " in entry[0]):
            torch._check(size == sum(sizes[term] for term in axis.split(" + ")))
        with noting_loops(sizes, self._seen().loops):
            outputs = self._unit.forward(inputs)
        self._seen().output_names.extend(outputs)
        return tuple(outputs.values())


def capture(root: torch.nn.Module, unit: Unit) -> Captured:
    try:
        program, seen = _export(root, unit, any_size=True)
    except (ValueError, ConstraintViolationError):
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
    """Without `any_size`, the tracer assumes that no dynamic size is ever 0 or 1."""
    seen = _Seen()
    dynamic = tuple(
        {index: torch.export.Dim.AUTO for index, axis in enumerate(unit.axes[name]) if axis} for name in unit.examples
    )
    with torch.no_grad(), torch.fx.experimental._config.patch(backed_size_oblivious=any_size):  # type: ignore[attr-defined]
        program = torch.export.export(
            _Wrapper(root, unit, seen),
            tuple(unit.examples.values()),
            dynamic_shapes=(dynamic,),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    return program, seen


def _expression(size: Any) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def _dimension(unit: Unit, output: str, index: int, size: Any, symbols: dict[str, str]) -> Dimension:
    """A formula is written with spaces between its terms, which is how Optimum's runtime reads one."""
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
    environment: Any = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if environment is None:
        return []
    deferred = (check for checks in environment.deferred_runtime_asserts.values() for check in checks)
    tests = (test for guard in (*environment.guards, *deferred) for test in guard.expr.atoms(sympy.Rel, Mod, PythonMod))
    terms = [term for test in tests for term in test.args]
    terms += [end for limits in program.range_constraints.values() for end in (limits.lower, limits.upper)]
    numbers = {abs(int(term)) for term in terms if isinstance(term, sympy.Integer)}
    return sorted(number for number in numbers if 2 < number < 1 << 20)
