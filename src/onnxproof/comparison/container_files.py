"""ONNX's `.pb` files of sequences, maps and optionals, beside those of tensors."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import MapProto, OptionalProto, SequenceProto, TensorProto, numpy_helper

from onnxproof.comparison.arrays import read_arrays
from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.values import as_text, boxed, is_text, unboxed

_LISTS: dict[int, str] = {
    SequenceProto.TENSOR: "tensor_values",
    SequenceProto.SEQUENCE: "sequence_values",
    SequenceProto.MAP: "map_values",
}


def read_value(path: Path) -> Arrays:
    """The one value of a `.pb` file, under its name or else the file's, as runtimes take it."""
    try:
        return {name: as_text(array) if is_text(array) else array for name, array in read_arrays(path).items()}
    except OnnxproofError:
        # A file does not say which message it holds. An optional has the fields of a sequence of at most one.
        for kind in (MapProto, SequenceProto):
            with suppress(OSError, DecodeError, ValueError, TypeError, KeyError):
                message = kind.FromString(content := path.read_bytes())
                message.DiscardUnknownFields()
                if content and message.ByteSize() == len(content):
                    return {str(message.name) or path.stem: boxed(_decoded(message))}
        raise


def as_declared(array: Array, declared: onnx.TypeProto) -> Array:
    """What `read_value` gave, without the list around it if it is an optional."""
    value = unboxed(array)
    if not declared.HasField("optional_type") or not isinstance(value, list) or len(value) > 1:
        return array
    if not value:
        return boxed(None)
    is_the_sequence = declared.optional_type.elem_type.HasField("sequence_type") and not isinstance(value[0], list)
    return array if is_the_sequence else boxed(value[0])


def _decoded(message: TensorProto | SequenceProto | MapProto) -> Any:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            raise ValueError("a container's tensors must be inside it")
        return numpy_helper.to_array(message)
    if isinstance(message, MapProto):
        keys = [key.decode() for key in message.string_keys] if message.string_keys else list(message.keys)
        if not keys and message.key_type not in (TensorProto.STRING, TensorProto.INT64):
            raise ValueError("a sequence of empty sequences has the same fields")
        return {key: value.item() for key, value in zip(keys, _items(message.values), strict=True)}
    return None if message.elem_type == SequenceProto.UNDEFINED and not message.tensor_values else _items(message)


def _items(message: SequenceProto) -> list[Any]:
    return [_decoded(each) for each in getattr(message, _LISTS[message.elem_type])]


def encoded(value: Any, name: str = "", note: str = "") -> Any:
    """The message of a container or a tensor. `note` becomes the doc string of each tensor in it."""
    if value is None:
        return OptionalProto(name=name, elem_type=OptionalProto.UNDEFINED)
    if isinstance(value, dict):
        message = MapProto(name=name, values=encoded(list(value.values()), note=note))
        if any(isinstance(key, str) for key in value):
            message.key_type, message.string_keys[:] = TensorProto.STRING, [key.encode() for key in value]
        else:
            message.key_type, message.keys[:] = TensorProto.INT64, list(value)
        return message
    if isinstance(value, list):
        kinds: dict[type, SequenceProto.DataType] = {dict: SequenceProto.MAP, list: SequenceProto.SEQUENCE}
        kind = kinds.get(type(next(iter(value), None)), SequenceProto.TENSOR)
        sequence = SequenceProto(name=name, elem_type=kind)
        getattr(sequence, _LISTS[kind]).extend(encoded(each, note=note) for each in value)
        return sequence
    tensor = numpy_helper.from_array(np.asarray(value, np.float32 if type(value) is float else None), name)
    tensor.doc_string = note
    return tensor
