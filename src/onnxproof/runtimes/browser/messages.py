"""What travels to and from the page: the length of a JSON header, the header, and the bytes of its tensors."""

import json
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from onnxproof.core.case import Arrays
from onnxproof.core.values import as_text, is_container, is_narrow, is_text
from onnxproof.runtimes.session import UnsupportedError

_LENGTH_BYTES = 4


def encoded(fields: Mapping[str, object], tensors: Arrays) -> bytes:
    entries, contents = [], []
    for name, array in tensors.items():
        entry: dict[str, object] = {"name": name, "dims": array.shape}
        if is_container(array) or is_narrow(array.dtype) or array.dtype.kind == "c":
            kind = "a sequence or a map" if is_container(array) else array.dtype.name
            raise UnsupportedError(f"onnxruntime-web cannot be given {kind}, as {name} is")
        if is_text(array):
            entries.append(entry | {"type": "string", "strings": as_text(array).ravel().tolist()})
        else:
            entries.append(entry | {"type": array.dtype.name, "bytes": array.nbytes})
            contents.append(array.tobytes())
    header = json.dumps({**fields, "tensors": entries}).encode()
    return b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *contents])


def decoded(message: bytes) -> tuple[dict[str, Any], Arrays]:
    start = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
    fields, tensors = json.loads(message[_LENGTH_BYTES:start]), Arrays()
    for entry in fields.pop("tensors"):
        if entry["type"] == "string":
            array = np.array(entry["strings"], object)
        else:
            array = np.frombuffer(message, entry["type"], prod(entry["dims"]), start).copy()
            start += entry["bytes"]
        tensors[entry["name"]] = array.reshape(entry["dims"])
    return fields, tensors
