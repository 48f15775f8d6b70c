"""Watches what the model's Python does with sizes and values while torch.export runs it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import sympy
import torch

from onnxproof.exporters.faults import Pin
from onnxproof.exporters.torch.own_code import OwnCode, is_loop, is_model_code, is_own
from onnxproof.exporters.torch.paths import Route
from onnxproof.sources.pytorch import private_api
from onnxproof.sources.pytorch.private_api import replaced


class Watcher:
    """Notes in `pins` where the code ties the graph to the example's `sizes`. With a `route`, that steers its tests."""

    def __init__(self, code: OwnCode, sizes: Mapping[str, Any], pins: dict[str, Pin], route: Route | None) -> None:
        self._code, self._pins, self._route, self._outermost = code, pins, route, sys._getframe(1)
        free = {axis: size for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
        self._symbols = {axis: private_api.expression_of(size).free_symbols for axis, size in free.items()}
        self._decided: dict[object, bool] = {}
        self._strengths: dict[str, int] = {}
        self._decide = torch.SymBool.__bool__

    @contextmanager
    def watching(self) -> Iterator[None]:
        decide_tensor = torch.Tensor.__bool__

        def tested_size(condition: torch.SymBool) -> bool:
            frame = sys._getframe(1)
            return self._test(condition, frame.f_back if frame.f_code.co_name == "__bool__" and frame.f_back else frame)

        def contains(tensor: torch.Tensor, element: Any) -> bool:
            return tested_tensor((tensor == element).any(), sys._getframe(1))

        def tested_tensor(tensor: torch.Tensor, frame: FrameType | None = None) -> bool:
            frame = frame or sys._getframe(1)
            if not is_model_code(frame.f_code.co_filename):
                return bool(decide_tensor(tensor))
            value: Any = tensor.reshape(()).to(torch.bool).item()
            return self._test(value, frame) if isinstance(value, torch.SymBool) else bool(value)

        with private_api.watching_numbers(self._made_a_number), replaced(torch.SymBool, "__bool__", tested_size):
            if self._route is None:
                yield
                return
            with replaced(torch.Tensor, "__bool__", tested_tensor), replaced(torch.Tensor, "__contains__", contains):
                yield

    def _made_a_number(self, expression: Any, frame: FrameType) -> None:
        if (axes := self._axes_in(expression)) and (line := self._code.running(frame, self._outermost)):
            loops = is_loop(line) and is_own(line.file)
            self._note(axes, Pin("loop" if loops else "number", line), strength=3 if loops else 2)

    def _test(self, condition: torch.SymBool, frame: FrameType) -> bool:
        file, route = frame.f_code.co_filename, self._route
        if not (is_model_code(file) if route else is_own(file)):
            return bool(self._decide(condition))
        expression = private_api.expression_of(condition)
        if expression in self._decided:
            return self._decided[expression]
        line, axes = self._code.running(frame, self._outermost), self._axes_in(expression)
        try:
            outcome, on_values = bool(self._decide(condition)), False
        except private_api.undecidable_error():
            if not (route and line):
                raise
            outcome, on_values = False, True
        if line and not on_values and not line.code.startswith("assert"):
            # Libraries test for sizes of 0 and 1 everywhere, so any other test is the likelier cause.
            is_telling = any(abs(number) > 2 for number in expression.atoms(sympy.Integer))
            self._note(axes, Pin("branch", line), strength=int(is_telling))
        if route and line and (on_values or (axes and is_own(file))):
            as_tensor = torch.scalar_tensor(condition, dtype=torch.bool)
            outcome = route.take(line, as_tensor, outcome, on_values=on_values)
        self._decided[expression] = outcome
        return outcome

    def _axes_in(self, expression: Any) -> list[str]:
        return [axis for axis, symbols in self._symbols.items() if symbols & expression.free_symbols]

    def _note(self, axes: list[str], pin: Pin, strength: int) -> None:
        for axis in (axis for axis in axes if strength > self._strengths.get(axis, -1)):
            self._pins[axis], self._strengths[axis] = pin, strength
