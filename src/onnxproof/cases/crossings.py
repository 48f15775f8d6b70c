"""The cheapest probes that cross a length: steps on a made-up cache, or one row that is just long enough."""

from collections.abc import Iterator
from dataclasses import replace

from onnxproof.cases.probes import Probe, at_size, one_row, padding_sides, rows_of_tokens
from onnxproof.core.signature import Axis, Landmark, Signature

LONGEST = 32_768
_STEPS = (1, 1, 3)
_PROMPT = 16
_CHEAP_CACHE_BYTES = 1 << 29
_SHORTEST_LONG_CACHE = 1024


def on_made_up_cache(signature: Signature, landmark: Landmark) -> Iterator[Probe]:
    """Steps that end at the landmark and pass it. A window also gets some at twice its size.

    Just past a window, a few rows of many are at stake, which only float32 can show.
    """
    axis, size = _decoded(signature), landmark.size
    across = size + sum(_STEPS[1:])
    if landmark.kind == "limit" or not axis.admits(across):
        yield from _stepping(signature, f"made_up_cache_up_to_{axis.nearest(size)}", axis.nearest(size), size)
        return
    yield from _stepping(signature, f"made_up_cache_across_{size}", across, size)
    if landmark.kind == "window" and (far := far_beyond(axis, size)) > across:
        for probe in _stepping(signature, f"made_up_cache_beyond_{size}", far, size):
            padded = {**probe.sizes, **rows_of_tokens(signature, 2)}
            sides = padding_sides(signature) if signature.estimate_cache_bytes(padded) <= _CHEAP_CACHE_BYTES else []
            yield replace(probe, sizes=padded, padding=sides[0]) if sides else probe


def far_beyond(axis: Axis, window: int) -> int:
    """Twice the window, but within any length that the model was made for: it would be blamed for what ends there."""
    limits = [each.size for each in axis.landmarks if each.kind != "window"]
    return axis.nearest(min(2 * window + 1, max(limits, default=LONGEST)))


def on_a_long_cache(signature: Signature) -> Iterator[Probe]:
    """For a model whose own limit is out of reach: steps on the longest cache that is cheap."""
    name, length = str(signature.decoded_axis), LONGEST
    while length and signature.estimate_cache_bytes(one_row(signature) | {name: length}) > _CHEAP_CACHE_BYTES:
        length //= 2
    if length >= _SHORTEST_LONG_CACHE and _decoded(signature).admits(length):
        yield from _stepping(signature, f"made_up_cache_up_to_{length}", length, length)


def in_one_row(signature: Signature, name: str, landmark: Landmark) -> Probe:
    """Some windows include their last position, so that nothing changes until two further on."""
    size = landmark.size
    past = {"limit": 0, "rotary": 1, "window": max(size // 8, 2)}[landmark.kind]
    return replace(at_size(signature, name, signature.axes[name].nearest(size + past)), near=size)


def _stepping(signature: Signature, name: str, length: int, near: int) -> Iterator[Probe]:
    # The rows to copy are the later half of the prompt, and a layer with a window must still hold them.
    prompt = min([_PROMPT, *(2 * each.size - 2 for each in _decoded(signature).landmarks if each.kind == "window")])
    if length > sum(_STEPS):
        sizes = one_row(signature) | {str(signature.decoded_axis): length}
        yield Probe(name, sizes, steps=_STEPS, prompt=prompt, near=near)


def in_first_layers(signature: Signature, probe: Probe, name: str) -> tuple[Probe, Probe]:
    """The probe for the first layers alone, and a short one like it, on which those are found in the graph."""
    long = replace(probe, name=f"first_layers({probe.name})", first_layers_of=name)
    length = probe.prompt + 1 + sum(probe.steps) if probe.steps else signature.axes[name].size
    return replace(long, name=f"short {long.name}", sizes={**probe.sizes, name: length}), long


def _decoded(signature: Signature) -> Axis:
    return signature.axes[str(signature.decoded_axis)]
