"""A graph's inputs with their roles, by standard names and by use. Every open dimension gets a name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import DECODER_TOKENS
from onnxproof.core.signature import Input
from onnxproof.graphs.program import Port
from onnxproof.sources.onnx.side_files import SideFiles
from onnxproof.sources.onnx.usage import Usage

_BESIDE_THE_TOKENS = ("attention_mask", "token_type_ids", "position_ids")


def read_inputs(
    ports: Sequence[Port], usage: Usage, side: SideFiles, given: Mapping[str, Sequence[int]], *, framed: bool = True
) -> tuple[list[Input], dict[str, int]]:
    """The inputs, and the axes that the graph fixes. Plain values get the range that the fewest graphs refuse."""
    inputs = [_input(port, _shape(port, given), usage, side, framed) for port in ports]
    fixed: dict[str, int] = {}

    def named(spec: Input) -> Input:
        """The input with its fixed axes named too, since rows of tokens are built by the names of their axes."""
        shape = tuple(
            size if isinstance(size, str) else f"{spec.name}[{index}]" for index, size in enumerate(spec.shape)
        )
        fixed.update({name: size for name, size in zip(shape, spec.shape, strict=True) if isinstance(size, int)})
        return replace(spec, shape=shape)

    tokens = {spec.name: spec for spec in inputs if spec.role == "tokens"}
    result = []
    for spec in inputs:
        own_name = DECODER_TOKENS if spec.name.startswith("decoder_") else "input_ids"
        own = tokens.get(own_name) or next(iter(tokens.values()), spec)
        if spec.role == "tokens":
            spec = named(spec)
        elif spec.role in ("mask", "segments", "positions") and _same_layout(spec, own) and _alone(ports):
            spec = replace(spec, shape=named(own).shape)
        result.append(spec)
    return result, fixed


def _same_layout(spec: Input, tokens: Input) -> bool:
    return tokens.role == "tokens" and _sizes(spec) == _sizes(tokens)


def _sizes(spec: Input) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in spec.shape]


def _alone(ports: Sequence[Port]) -> bool:
    """Whether there is one sequence. Beside a KV cache or a second one, a mask may be longer than the tokens."""
    return sum(len(port.shape or ()) > 1 for port in ports if port.name not in _BESIDE_THE_TOKENS) <= 1


def _shape(port: Port, given: Mapping[str, Sequence[int]]) -> tuple[int | str, ...]:
    declared = (None,) * len(given.get(port.name, (0, 0))) if port.shape is None else port.shape
    return tuple(
        f"{port.name}[{index}]" if size is None or size == "?" else size for index, size in enumerate(declared)
    )


def _input(port: Port, shape: tuple[int | str, ...], usage: Usage, side: SideFiles, framed: bool) -> Input:
    name, kind = port.name, np.dtype(port.dtype).kind
    if kind not in "biuf":
        raise OnnxproofError(
            f"{usage.graph.path} takes {name}, which is not a tensor of numbers that onnxproof can make. "
            "Give an original whose inputs are booleans, integers or float16 to float64."
        )
    plain = Input(name, port.dtype, "values", shape, *{"f": (0.1, 1.0), "b": (0, 1)}.get(kind, (1, 1)))
    rows = min((count for _, count in usage.tables_indexed_by(name)), default=0) if kind != "b" else 0
    if name.endswith("input_ids"):
        rows = rows or next(iter(side.numbers("vocab_size")), 0)
    if len(shape) > 1 and kind in "iu" and name.endswith("position_ids"):
        return replace(plain, role="positions")
    if len(shape) > 1 and rows and name.endswith(("token_type_ids", "segment_ids")):
        return replace(plain, role="segments", low=0, high=rows - 1)
    if rows:
        size = min(rows, np.iinfo(port.dtype).max + 1) if kind != "f" else rows
        if len(shape) < 2:
            return replace(plain, low=0, high=size - 1)
        vocabulary = side.vocabulary(size, framed=framed and name != DECODER_TOKENS)
        return replace(plain, role="tokens", vocabulary=vocabulary)
    by_name = name.endswith(("attention_mask", "input_mask"))
    if len(shape) in (2, 3) and (by_name or (kind != "f" and len(shape) == 2 and usage.is_attention_mask(name))):
        return replace(plain, role="mask", low=0)
    if name == "input_values":
        return replace(plain, role="waveform")
    return replace(plain, role="pixels") if name == "pixel_values" else plain
