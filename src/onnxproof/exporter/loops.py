"""Notices Python loops over a dynamic size. The graph holds such a loop's body only as often as the example ran it."""

import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

_LOOP = re.compile(r"\bfor\b.*\bin range\(")


@contextmanager
def unrolled_loops() -> Iterator[list[str]]:
    """Where they are."""
    places: list[str] = []
    as_index = torch.SymInt.__index__

    def noted(size: torch.SymInt) -> int:
        frame = sys._getframe(1)
        file = Path(frame.f_code.co_filename)
        in_loop = "torch" not in file.parts and _LOOP.search(linecache.getline(str(file), frame.f_lineno))
        if in_loop and size.node.expr.free_symbols:
            places.append(f"{file.name}, line {frame.f_lineno}")
        return int(as_index(size))

    with patch.object(torch.SymInt, "__index__", noted):
        yield places
