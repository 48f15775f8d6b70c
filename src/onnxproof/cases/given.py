"""The inputs that the user gives or describes, beside the generated cases."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnxproof.cases.notation import EVERY_INPUT, Range, Shapes, parse_ranges, parse_shapes
from onnxproof.core.samples import Sample


@dataclass(frozen=True)
class Given:
    """What `GivenInputs` hold, once read."""

    shapes: Shapes
    ranges: Mapping[str, Range]
    samples: Sequence[Sample] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class GivenInputs:
    """Shapes and ranges are mappings by input name, or strings as Polygraphy takes them."""

    files: Sequence[str | os.PathLike[str]] = ()
    shapes: Mapping[str, Sequence[int]] | Sequence[str] = ()
    value_ranges: Mapping[str, tuple[float, float]] | Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.files or self.shapes or self.value_ranges)

    def read(self) -> Given:
        """Refuses what can be refused without the model. The files are read once."""
        return self._given

    @cached_property
    def _given(self) -> Given:
        shapes, ranges = parse_shapes(self.shapes), parse_ranges(self.value_ranges)
        if not self.files:
            return Given(shapes, ranges)
        from onnxproof.cases.readers.paths import read_paths  # imports Pillow, which most runs do without

        intake = read_paths(self.files)
        return Given(shapes, ranges, intake.samples, intake.notes)

    def recorded(self) -> dict[str, Any]:
        """For the report's options."""
        given = self.read()
        options = {
            "inputs": [os.fspath(path) for path in self.files],
            "input_shapes": {name: list(shape) for name, shape in given.shapes.items()},
            "val_range": {"*" if name == EVERY_INPUT else name: list(ends) for name, ends in given.ranges.items()},
        }
        return {name: value for name, value in options.items() if value}
