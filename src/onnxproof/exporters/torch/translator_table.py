"""Keeps the translator's table of operators. It would build it again for every graph, which takes most of a second."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.onnx._internal.exporter._registration import ONNXRegistry

_BUILD = vars(ONNXRegistry)["from_torchlib"]
_built = cache(ONNXRegistry.from_torchlib)


@contextmanager
def remembered_table() -> Iterator[None]:
    registry: Any = ONNXRegistry
    registry.from_torchlib = staticmethod(_own_copy)
    try:
        yield
    finally:
        registry.from_torchlib = _BUILD


def _own_copy(**options: int) -> ONNXRegistry:
    """Each export adds its own translations to the table that it gets."""
    table = copy.copy(_built(**options))
    table.functions = {target: list(choices) for target, choices in table.functions.items()}
    return table
