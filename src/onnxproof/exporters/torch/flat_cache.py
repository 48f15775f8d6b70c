"""A transformers cache as flat, named tensors: whatever its layers hold, and a cache that holds the same again."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils

from onnxproof.core import graph_names as names
from onnxproof.sources.hf.caches import PLAIN_LAYERS
from onnxproof.sources.pytorch.original import Tensors


def _layers_named(*kinds: str) -> tuple[Any, ...]:
    """Those that this release of transformers has."""
    return tuple(getattr(cache_utils, kind) for kind in kinds if hasattr(cache_utils, kind))


_IDLE = _layers_named("DummyLayer")
_STATES_ALONE = _layers_named("LinearAttentionLayer")
_HYBRID = _layers_named("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer")


def unknown_kinds(cache: Any, *, states: bool) -> list[str]:
    """The classes in a model's own cache that cannot be made flat, with or without allowing for `states`."""
    if type(cache) is not cache_utils.DynamicCache:
        return ["none" if cache is None else type(cache).__name__]
    known = (*PLAIN_LAYERS, *(_IDLE + _STATES_ALONE + _HYBRID if states else ()))
    return sorted({type(layer).__name__ for layer in cache.layers if type(layer) not in known})


class _NewStates:
    """For a layer that replaces its states. transformers' own overwrite theirs, which would change a graph's inputs."""

    conv_states: dict[int, Any]
    recurrent_states: dict[int, Any]
    has_previous_state: dict[int, bool]
    tokens_so_far = 0

    def update_conv_state(self, new: torch.Tensor, state_idx: int = 0, **settings: Any) -> torch.Tensor:
        width, past = settings.get("conv_kernel_size") or new.shape[-1], self.conv_states[state_idx]
        whole = new if past is None else torch.cat([past, new], -1)
        if past is None and new.shape[-1] < width:
            whole = torch.nn.functional.pad(new, (width - new.shape[-1], 0))
        self.conv_states[state_idx], self.has_previous_state[state_idx] = whole[..., -width:], True
        return whole

    def update_recurrent_state(self, new: torch.Tensor, state_idx: int = 0, **settings: Any) -> torch.Tensor:
        self.recurrent_states[state_idx] = new
        return new

    def get_seq_length(self) -> Any:
        return super().get_seq_length() if hasattr(self, "keys") else self.tokens_so_far  # type: ignore[misc]


class FlatCache:
    """It is modelled on a cache that the model made itself. Layers keep every position, so a window is only a mask.

    `recurrent` is the word for its recurrent states, and `part` follows the layer in the names of keys and values.
    """

    def __init__(self, own: Any, recurrent: str = "recurrent", part: str = "") -> None:
        self._own_layers, self._part = list(own.layers), part
        self._kinds = {"conv": "conv_states", recurrent: "recurrent_states"}

    def entries(self, cache: Any, side: str) -> Tensors:
        return {
            name: holder[key]
            for index, layer in enumerate(cache.layers)
            for name, holder, key in self._places(layer, index, side)
            if holder[key] is not None
        }

    def holding(self, past: Tensors, tokens_so_far: int = 0) -> Any:
        cache = cache_utils.DynamicCache()
        cache.layers = [_empty_like(layer) for layer in self._own_layers]
        for index, layer in enumerate(cache.layers):
            held = [place for place in self._places(layer, index, names.PAST) if place[0] in past]
            if keys := [past[name][:1, :, :1] for name, _, key in held if isinstance(key, str)]:
                layer.lazy_initialization(*keys)
            for name, holder, key in held:
                holder[key] = past[name]
            if isinstance(layer, _NewStates):
                layer.tokens_so_far = tokens_so_far
                layer.has_previous_state |= {key: True for _, _, key in held if isinstance(key, int)}
        return cache

    def _places(self, layer: Any, index: int, side: str) -> Iterator[tuple[str, dict[Any, Any], str | int]]:
        """Each tensor that the layer could hold: its name, and the dictionary and key under which it is kept."""
        for kind, attribute in self._kinds.items():
            states = getattr(layer, attribute, {})
            yield from ((names.state_name(side, kind, index, key), states, key) for key in states)
        if hasattr(layer, "keys"):
            yield from ((f"{side}.{index}{self._part}.{word}", vars(layer), f"{word}s") for word in ("key", "value"))


def _empty_like(layer: Any) -> Any:
    if type(layer) in PLAIN_LAYERS:
        return cache_utils.DynamicLayer()
    if type(layer) in _IDLE:
        return type(layer)()
    base = _HYBRID[0] if type(layer) in _HYBRID else type(layer)
    return type(base.__name__, (_NewStates, base), {})(number_of_states=layer.number_of_states)
