"""The inputs that a client fills in by itself where a graph has them and the caller gave none."""

from collections.abc import Mapping

import numpy as np

from onnxproof.core import graph_names as names
from onnxproof.core.case import Array
from onnxproof.graphs.program import Port

# Each with the value that changes nothing, in words for the report.
NEUTRAL = {
    "attention_mask": "ones",
    "decoder_attention_mask": "ones",
    "pixel_mask": "ones",
    "token_type_ids": "zeros",
    "position_ids": "positions from 0",
    "num_logits_to_keep": "the number of tokens",
}
FILLED_IN = (*NEUTRAL, "cache_position", names.USE_CACHE_BRANCH)

_DESCRIBED = {"pixel_mask": "pixel_values", "decoder_attention_mask": names.DECODER_TOKENS}


def main_input(inputs: Mapping[str, Array]) -> Array:
    """The input whose rows and length the others follow."""
    return inputs.get("input_ids", next(iter(inputs.values())))


def filled_in(name: str, ports: Mapping[str, Port], inputs: Mapping[str, Array]) -> Array:
    """A value for the input `name` that suits the others."""
    declared = ports[name].shape
    main = (inputs[_DESCRIBED[name]] if _DESCRIBED.get(name) in inputs else main_input(inputs)).shape
    if name in ("num_logits_to_keep", names.USE_CACHE_BRANCH):
        return np.full((1,) * len(declared or ()), main[-1] if name == "num_logits_to_keep" else False)
    if name == "cache_position":
        return np.arange(main[-1])
    shape = _shape(declared, main, _named_sizes(ports, inputs)) if declared else main
    if name == "position_ids":
        return np.broadcast_to(np.arange(shape[-1]), shape)
    return np.zeros(shape) if name == "token_type_ids" else np.ones(shape)


def _named_sizes(ports: Mapping[str, Port], inputs: Mapping[str, Array]) -> dict[str, int]:
    return {
        axis: size
        for name, port in ports.items()
        if name in inputs
        for axis, size in zip(port.shape or (), inputs[name].shape, strict=False)
        if isinstance(axis, str)
    }


def _shape(declared: tuple[int | str | None, ...], main: tuple[int, ...], named: Mapping[str, int]) -> tuple[int, ...]:
    """What the graph leaves open follows the main input: its rows, then its last axes."""
    trailing = (*(1,) * len(declared), *main[1:])[len(main) :]
    pairs = zip(declared, (main[0], *trailing), strict=True)
    return tuple(axis if isinstance(axis, int) else named.get(axis or "", size) for axis, size in pairs)
