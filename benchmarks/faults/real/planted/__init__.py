"""The pairs, one module for each kind, and the choice of some."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..pairs import Pair
from . import lengths, quantised, side_files, weights

# The slowest come first, so that no worker is left with one of them at the end.
PAIRS = {
    value.name: value
    for module in (lengths, side_files, weights, quantised)
    for value in vars(module).values()
    if isinstance(value, Pair)
}


def select(patterns: Sequence[str]) -> list[Pair]:
    return [
        pair
        for pair in PAIRS.values()
        for names in [(pair.name, pair.export.name, pair.export.original.name)]
        if any(fnmatchcase(name, pattern) for pattern in patterns for name in names)
    ]
