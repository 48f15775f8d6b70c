"""Turns two values of any ONNX type into two arrays of numbers, which are equal exactly where the values are."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxproof.comparison.distance import Pair
from onnxproof.core.case import Array
from onnxproof.core.text import some_of
from onnxproof.core.values import as_text, is_container, is_narrow, is_text, unboxed

_MOST_KEYS_SHOWN = 8


@dataclass(frozen=True)
class Unlike(Pair):
    """Two values whose elements cannot be lined up. Its arrays differ in shape, so nothing takes them for equal."""

    complaint: str = ""


def paired(actual: Array, desired: Array, mask: Array | None = None) -> Pair:
    if is_container(actual) or is_container(desired):
        if difference := _difference(unboxed(actual), unboxed(desired)):
            return _unlike(*difference)
        actual, desired, mask = _contents(unboxed(actual)), _contents(unboxed(desired)), None
    if is_text(actual) != is_text(desired):
        return _unlike(_kind(actual), _kind(desired))
    if is_text(actual):
        codes: dict[str, int] = {}  # negative, so that none is taken for an index into scores
        actual, desired = (
            np.array([codes.setdefault(word, -1 - len(codes)) for word in as_text(each).flat], np.int64).reshape(
                each.shape
            )
            for each in (actual, desired)
        )
    elif is_narrow(actual.dtype) and actual.dtype == desired.dtype:
        wide = np.int8 if "int" in actual.dtype.name else np.float32
        actual, desired = actual.astype(wide), desired.astype(wide)
    elif is_narrow(desired.dtype):
        return _unlike(_kind(actual), _kind(desired))
    return Pair(actual, desired, mask)


def _unlike(ours: str, theirs: str, place: str = "") -> Unlike:
    complaint = f"has {ours} at {place} instead of {theirs}" if place else f"is {ours} instead of {theirs}"
    return Unlike(np.zeros(1), np.zeros(2), complaint=complaint)


def _difference(ours: object, theirs: object, place: str = "") -> tuple[str, str, str] | None:
    """The first place at which two containers differ in anything but their elements, and what each has there."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        inner = [(key, ours[key], theirs[key]) for key in theirs]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        inner = [(index, *pair) for index, pair in enumerate(zip(ours, theirs, strict=True))]
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        own, other = (sorted(one.keys() - two.keys()) for one, two in ((ours, theirs), (theirs, ours)))
        keys = (f"a map with {some_of(map(repr, each), _MOST_KEYS_SHOWN) or 'no further key'}" for each in (own, other))
        return next(keys), next(keys), place
    else:
        return None if _kind(ours) == _kind(theirs) else (_kind(ours), _kind(theirs), place)
    return next(filter(None, (_difference(one, other, f"{place}[{key!r}]") for key, one, other in inner)), None)


def _kind(value: object) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, list | dict):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    array = _tensor(value)
    return f"a {'string' if is_text(array) else array.dtype.name} tensor of {list(array.shape)}"


def _tensor(value: object) -> Array:
    """Runtimes give the values of a map as Python's numbers, where a file has float32."""
    return np.asarray(value, np.float32 if type(value) is float else None)


def _contents(value: object) -> Array:
    """A container's elements, with a row for each of its items where these are of one size."""
    items = value if isinstance(value, list) else [value]
    rows = [np.concatenate(flat) for item in items if (flat := [each.ravel() for each in _tensors(item)])]
    if not rows:
        return np.ones(1, bool)  # it is as empty as the other
    return np.stack(rows) if len({row.size for row in rows}) == 1 else np.concatenate(rows)


def _tensors(value: object) -> Iterator[Array]:
    if isinstance(value, dict):
        yield from (each for key in sorted(value) for each in _tensors(value[key]))
    elif isinstance(value, list):
        yield from (each for item in value for each in _tensors(item))
    elif value is not None:
        yield _tensor(value)
