"""Gives PyTorch a large matrix in blocks that fit the processor's cache.

Its own product first copies the whole matrix, which on a few rows takes as long as the arithmetic. Each result is
the same sum, by the same float32 kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

_LARGE_WEIGHT = 1 << 22
_BLOCK = 64
_ROWS_THAT_GAIN = range(2, 384)


@contextmanager
def in_blocks(root: torch.nn.Module) -> Iterator[None]:
    layers = [module for module in root.modules() if _is_large_and_plain(module)]
    for layer in layers:
        layer.forward = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_large_and_plain(module: torch.nn.Module) -> bool:
    return (
        type(module) is torch.nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is torch.nn.Parameter
        and module.weight.numel() >= _LARGE_WEIGHT
        and module.weight.is_contiguous()
    )


def _linear(layer: torch.nn.Module, input: torch.Tensor) -> torch.Tensor:
    assert isinstance(layer, torch.nn.Linear)
    weight = layer.weight
    plain = not input.is_nested and not torch.is_autocast_enabled("cpu")
    fits = plain and input.shape[-1:] == weight.shape[1:] and len(weight) >= _BLOCK
    if not fits or input.numel() // weight.shape[1] not in _ROWS_THAT_GAIN:
        return torch.nn.Linear.forward(layer, input)
    rows = input.reshape(-1, weight.shape[1]).contiguous()
    whole = len(weight) - len(weight) % _BLOCK
    blocks = weight[:whole].unflatten(0, (-1, _BLOCK))
    product = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1)
    if whole < len(weight):
        product = torch.cat([product, rows @ weight[whole:].T], dim=1)
    product = product if layer.bias is None else product + layer.bias
    return product.reshape(*input.shape[:-1], len(weight))
