"""The inputs that the user gives or describes, beside the generated cases."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class GivenInputs:
    """Shapes and ranges are mappings by input name, or strings as Polygraphy takes them."""

    files: Sequence[str | os.PathLike[str]] = ()
    shapes: Mapping[str, Sequence[int]] | Sequence[str] = ()
    value_ranges: Mapping[str, tuple[float, float]] | Sequence[str] = ()
