"""What a network's inputs are: their roles, their values, and names for their open axes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import isclose

import numpy as np
import tensorflow as tf

from onnxproof.cases.input_search import InputSearch, last_accepted
from onnxproof.core.signature import AxisKind, Input, Vocabulary
from onnxproof.sources.tensorflow.network import DeclaredInput, TensorFlowModel
from onnxproof.sources.tensorflow.saved_model import all_nodes

BATCH, LENGTH = "batch_size", "sequence_length"
_SIDES = ("depth", "height", "width")
_CHANNELS = (1, 3, 4)
_LARGEST_ID = 1 << 24  # the last whole number that float32 tells from the next
_PIXEL_SCALES = (255, 127.5)


def declared_inputs(network: TensorFlowModel) -> tuple[Input, ...]:
    """The inputs, with names for open axes. Only the first axis of each meaning goes without its input's name."""
    has_images = any(map(_is_image, network.ports))
    takes_bytes = has_images and _rescales_pixels(network)
    inputs: list[Input] = []
    taken: set[str] = set()
    for port in network.ports:
        shape: list[int | str] = []
        for size, meaning in zip(port.shape, _meanings(port), strict=True):
            shared = meaning not in taken or (meaning == BATCH and network.has_one_batch_axis)
            name = meaning if shared else f"{port.name}_{meaning}"
            shape.append(name if size is None else size)
        taken.update(map(str, shape))
        kind = np.dtype(port.dtype).kind
        # Ranges that nearly every model accepts; trials widen those that do not start at 0.
        spec = Input(port.name, port.dtype, "values", tuple(shape), *{"f": (0.1, 1.0), "b": (0, 1)}.get(kind, (1, 1)))
        if _is_image(port):
            spec = replace(spec, role="pixels")
            spec = replace(spec, low=0, high=255) if takes_bytes or port.dtype == "uint8" else spec
        elif port.name.endswith("mask"):
            spec = replace(spec, role="mask", low=0, high=1) if len(shape) == 2 else spec
        inputs.append(spec)
    return tuple(inputs)


def kind_of(axis: str, inputs: Sequence[Input] = ()) -> AxisKind:
    if axis.endswith(BATCH):
        return "batch"
    return "side" if axis.endswith(_SIDES) else "length"


def with_id_ranges(search: InputSearch, sizes: Mapping[str, int], table_sizes: Sequence[int]) -> Iterator[Input]:
    """The inputs, with the range of those that pick from a table, whatever their type: Keras ids are often floats."""
    for spec in search.template.inputs:
        has_ids = spec.role == "values" and spec.dtype != "bool"
        count = _id_count(search, sizes, spec, table_sizes) if has_ids else None
        if count is None:
            yield spec
        elif len(spec.shape) == 2 and spec.name.endswith(("type_ids", "segment_ids")):
            yield replace(spec, role="segments", low=0, high=count - 1)
        elif len(spec.shape) > 1:
            yield replace(spec, role="tokens", vocabulary=Vocabulary(count))
        else:
            yield replace(spec, low=0, high=count - 1)


def _id_count(search: InputSearch, sizes: Mapping[str, int], spec: Input, table_sizes: Sequence[int]) -> int | None:
    def accepts(value: int) -> bool:
        inputs = [replace(each, low=value, high=value) if each is spec else each for each in search.template.inputs]
        return search.result(sizes, inputs) is not None

    def split(accepted: int, refused: int) -> int:
        likely = [value for size in table_sizes for value in (size - 1, size) if accepted < value < refused]
        return likely[len(likely) // 2] if likely else (accepted + refused) // 2

    limits = np.finfo(spec.dtype) if np.dtype(spec.dtype).kind == "f" else np.iinfo(spec.dtype)
    largest = min(int(limits.max), _LARGEST_ID)
    return None if accepts(largest) else last_accepted(accepts, 0, largest, split) + 1


def _is_image(port: DeclaredInput) -> bool:
    has_channels = len(port.shape) == 4 and (port.shape[3] in _CHANNELS or port.shape[1] in _CHANNELS)
    return has_channels and port.dtype.startswith(("float", "uint8"))


def _meanings(port: DeclaredInput) -> list[str]:
    rank = len(port.shape)
    if rank == 4 and port.shape[1] in _CHANNELS and port.shape[3] not in _CHANNELS:
        return [BATCH, "num_channels", "height", "width"]
    if rank in (4, 5):
        return [BATCH, *_SIDES[5 - rank :], "num_channels"]
    return [BATCH, LENGTH, "feature_size", *(f"axis_{index}" for index in range(3, rank))][:rank]


def _rescales_pixels(network: TensorFlowModel) -> bool:
    """Whether the model divides by 255 or by half of it, and so takes images as they are stored."""
    nodes = all_nodes(network.traced().graph.as_graph_def())
    divisors = {node.input[1].partition(":")[0] for node in nodes if node.op == "RealDiv"}
    for node in (node for node in nodes if node.op == "Const"):
        tensor = node.attr["value"].tensor
        if not tensor.tensor_shape.dim and tf.as_dtype(tensor.dtype).is_floating:
            value = float(tf.make_ndarray(tensor))
            for scale in _PIXEL_SCALES:
                if isclose(value, scale if node.name in divisors else 1 / scale, rel_tol=1e-3):
                    return True
    return False
