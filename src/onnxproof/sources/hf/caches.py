"""The caches of transformers' generative models: how they are passed, and how one is made longer."""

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


def lengthen(cache: Any, case: Case, layers: int | None = None) -> None:
    """Add the case's made-up rows to the first `layers`, or to all. A layer with a window trims them by itself.

    A recurrent state has no rows, and stays as the prompt left it.
    """

    def made_up(cached: torch.Tensor, *, of_values: bool) -> torch.Tensor:
        rows, factors = map(torch.from_numpy, case.made_up_rows(of_values=of_values))
        return cached[..., rows, :] * factors[:, None]

    for layer in getattr(cache, "self_attention_cache", cache).layers[:layers]:
        if getattr(layer, "keys", None) is None:
            continue
        if all(type(layer).update is not plain.update for plain in PLAIN_LAYERS) or _is_compressed(layer):
            raise TypeError(f"a {type(layer).__name__} holds more than keys and values, and cannot be made up")
        layer.update(made_up(layer.keys, of_values=False), made_up(layer.values, of_values=True))


def _is_compressed(layer: object) -> bool:
    return isinstance(layer, getattr(cache_utils, "DynamicCompressedLayer", ()))
