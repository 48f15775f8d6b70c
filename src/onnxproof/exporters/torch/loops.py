"""Notices Python loops over a dynamic size. The graph holds such a loop's body only as often as the example ran it."""

import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

_LOOP = re.compile(r"\bfor\b.*\bin range\(")
_TORCH = Path(torch.__file__).parent


@contextmanager
def noting_loops(sizes: Mapping[str, Any], places: dict[str, str]) -> Iterator[None]:
    """For each axis of `sizes` that a loop's count depends on, `places` gets where that loop is."""
    symbols = {axis: size.node.expr.free_symbols for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    as_index = torch.SymInt.__index__

    def noted(count: torch.SymInt) -> int:
        frame = sys._getframe(1)
        file = Path(frame.f_code.co_filename)
        if not file.is_relative_to(_TORCH) and _LOOP.search(linecache.getline(str(file), frame.f_lineno)):
            for axis in (axis for axis in symbols if symbols[axis] & count.node.expr.free_symbols):
                places.setdefault(axis, f"{file.name}, line {frame.f_lineno}")
        return int(as_index(count))

    with patch.object(torch.SymInt, "__index__", noted):
        yield
