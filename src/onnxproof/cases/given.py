"""The inputs that the user gives or describes, beside the generated cases."""

import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnxproof.core.case import ArraySample, Sample
from onnxproof.core.errors import OnnxproofError

Shapes = dict[str, tuple[int, ...]]
Range = tuple[float | None, float | None]  # an end that is None stays the model's own
EVERY_INPUT = ""


@dataclass(frozen=True)
class Given:
    """What `GivenInputs` hold, once read."""

    shapes: Shapes
    ranges: Mapping[str, Range]
    samples: Sequence[Sample] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class GivenInputs:
    """Files, shapes and ranges as the user gave them.

    Shapes and ranges are mappings by input name, or in Polygraphy's notation: `name:[1,16]`, `name:1x16`, `[0,1]`. A
    name may hold colons.
    """

    files: Sequence[str | os.PathLike[str]] = ()
    shapes: Mapping[str, Sequence[int]] | Sequence[str] = ()
    value_ranges: Mapping[str, tuple[float, float]] | Sequence[str] = ()
    arrays: Sequence[ArraySample] = ()  # given in Python
    columns: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.files or self.shapes or self.value_ranges)

    def read(self) -> Given:
        """Refuses what can be refused without the model. The files are read once."""
        return self._given

    @cached_property
    def _given(self) -> Given:
        shapes, ranges = parse_shapes(self.shapes), parse_ranges(self.value_ranges)
        if not self.files:
            return Given(shapes, ranges, self.arrays)
        from onnxproof.cases.readers.paths import read_paths  # imports Pillow, which most runs do without

        intake = read_paths(self.files, self.columns)
        return Given(shapes, ranges, intake.samples, intake.notes)

    def recorded(self) -> dict[str, Any]:
        """For the report's options."""
        given = self.read()
        options = {
            "inputs": [os.fspath(path) for path in self.files],
            "column": list(self.columns),
            "input_shapes": {name: list(shape) for name, shape in given.shapes.items()},
            "val_range": {"*" if name == EVERY_INPUT else name: list(ends) for name, ends in given.ranges.items()},
        }
        return {name: value for name, value in options.items() if value}


def parse_shapes(given: Mapping[str, Sequence[int]] | Sequence[str]) -> Shapes:
    shapes: Shapes = {}
    for name, sizes, shown in _entries("--input-shapes", given):
        try:
            shape = tuple(int(size) if isinstance(size, str) else operator.index(size) for size in sizes)
        except (TypeError, ValueError):
            shape = (0,)
        if not name or min(shape, default=1) < 1:
            advice = "Write it as input_ids:[1,16] or input_ids:1x16."
            raise OnnxproofError(f"--input-shapes {shown} is not a name and whole sizes of 1 or more. {advice}")
        shapes[name] = shape
    return shapes


def parse_ranges(given: Mapping[str, tuple[float, float]] | Sequence[str]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for name, ends, shown in _entries("--val-range", given):
        try:
            low, high = (None if end in (None, "") else float(end) for end in ends)
        except (TypeError, ValueError):
            low = high = math.nan
        numbers = [end for end in (low, high) if end is not None]
        if not numbers or not all(map(math.isfinite, numbers)) or numbers != sorted(numbers):
            advice = "Write it as [0,1] or name:[0,1]."
            raise OnnxproofError(f"--val-range {shown} is not two finite numbers, the lower first. {advice}")
        ranges[name] = low, high
    return ranges


def _entries(flag: str, given: Mapping[str, Any] | Sequence[str]) -> Iterator[tuple[str, Iterable[Any], str]]:
    """Each entry's name, its values, and how to show it in a message."""
    if isinstance(given, Mapping):
        for name, each in given.items():
            yield name, _values(each) if isinstance(each, str) else each, f"{name}:{each}"
        return
    seen = set()
    for entry in [given] if isinstance(given, str) else given:
        if not isinstance(entry, str):
            raise OnnxproofError(f"{flag} is {given}. Give a mapping by input name, or strings such as name:[1,2].")
        name, _, values = entry.strip().rpartition(":")
        if name in seen:
            raise OnnxproofError(f"{flag} is given twice for {name or 'all inputs'}. Keep one.")
        seen.add(name)
        yield name, _values(values), entry


def _values(text: str) -> list[str]:
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        return [each.strip() for each in text[1:-1].split(",")] if text[1:-1].strip() else []
    return text.lower().split("x")
