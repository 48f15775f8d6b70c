"""The caches of transformers' generative models: how they are passed, what they hold, and how one is made longer."""

from typing import Any

import torch
from transformers import cache_utils

from onnxproof.core.case import Case
from onnxproof.sources.hf.inputs import forward_parameters

PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def cache_keyword(model: Any) -> str:
    """transformers is renaming `past_key_values` to `cache`."""
    return "cache" if "cache" in forward_parameters(model) else "past_key_values"


def cache_of(result: Any) -> Any:
    names = ("cache", "past_key_values", "cache_params", "state", "mems")
    return next((result[name] for name in names if name in result), None)


def has_recurrent_layers(config: Any) -> bool:
    classes = getattr(cache_utils, "DYNAMIC_LAYER_TYPE_MAPPING", {})
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return any(hasattr(classes.get(kind), "update_recurrent_state") for kind in kinds)


def holds_only_states(cache: Any) -> bool:
    layers = getattr(cache, "layers", ())
    return any(map(_states_of, layers)) and all(getattr(layer, "keys", None) is None for layer in layers)


def spoil_recurrent_states(cache: Any) -> bool:
    """Fill them with NaN, so that whatever reads them shows it. Returns whether there are any."""
    states = [state for layer in getattr(cache, "layers", ()) for state in _states_of(layer, ("recurrent_states",))]
    for state in states:
        state.fill_(torch.nan)
    return bool(states)


def _states_of(layer: object, kinds: tuple[str, ...] = ("conv_states", "recurrent_states")) -> list[torch.Tensor]:
    held = (getattr(layer, kind, None) for kind in kinds)
    return [state for each in held if isinstance(each, dict) for state in each.values() if state is not None]


def lengthen(cache: Any, case: Case, layers: int | None = None) -> None:
    """Add the case's made-up rows to the first `layers`, or to all. A layer with a window trims them by itself.

    A recurrent state has no rows, and stays as the prompt left it.
    """

    def made_up(cached: torch.Tensor, *, of_values: bool) -> torch.Tensor:
        rows, factors = map(torch.from_numpy, case.made_up_rows(of_values=of_values))
        return cached[..., rows, :] * factors[:, None]

    for layer in getattr(cache, "self_attention_cache", cache).layers[:layers]:
        if hasattr(layer, "cumulative_length_linear"):  # positions and masks may be counted from it
            layer.cumulative_length_linear += case.made_up
        if getattr(layer, "keys", None) is None:
            continue
        if all(type(layer).update is not plain.update for plain in PLAIN_LAYERS) or _is_compressed(layer):
            raise TypeError(f"a {type(layer).__name__} holds more than keys and values, and cannot be made up")
        layer.update(made_up(layer.keys, of_values=False), made_up(layer.values, of_values=True))


def _is_compressed(layer: object) -> bool:
    return isinstance(layer, getattr(cache_utils, "DynamicCompressedLayer", ()))
