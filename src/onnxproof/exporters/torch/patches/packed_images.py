"""Encoders that pack all images into one sequence, without their loops over the images.

Where the model splits that sequence by image, it gets it back whole. Attention over such a piece is masked instead.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from onnxproof.exporters.torch.patches.runs import owners, same_run_bias, total_of
from onnxproof.sources.pytorch import private_api
from onnxproof.sources.pytorch.private_api import replaced


class _Lengths(list[int]):
    """Stands for the list of a tensor's values, whose number is not known."""

    def __init__(self, values: Tensor) -> None:
        self.values = values


@contextmanager
def in_one_piece(root: torch.nn.Module, patches: Any) -> Iterator[None]:
    """For the trace of an encoder that gets so many `patches`, if it packs them."""
    traced, get_interface = private_api.traced_tensor(), AttentionInterface.get_interface
    split, iterate, length, as_list = traced.split, traced.__iter__, traced.__len__, traced.tolist
    pending: list[Tensor] = []

    def whole(tensor: Tensor, sizes: Any, dim: int = 0) -> Any:
        if not isinstance(sizes, _Lengths):
            return split(tensor, sizes, dim)
        pending[:] = [sizes.values] if tensor.ndim == 4 else []
        return (tensor,)

    def attend(plain: Callable[..., Any], module: Any, query: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if pending:
            keywords["attention_mask"] = same_run_bias(pending.pop(), query.shape[2])
        return plain(module, query, *arguments, **keywords)

    changes: list[tuple[object, str, object]] = [
        (traced, "tolist", lambda x: _Lengths(x) if _is_of_images(x, 1) else as_list(x)),
        (torch.Tensor, "split", whole),
        (torch, "split", whole),
        (torch, "repeat_interleave", partial(_repeated, torch.repeat_interleave)),
        (torch.Tensor, "__iter__", lambda x: iter([x.flatten(0, 1)]) if _is_of_images(x, 3) else iterate(x)),
        (torch.Tensor, "__len__", lambda x: 1 if _is_of_images(x, 3) else length(x)),
        (AttentionInterface, "get_interface", lambda *a, **k: partial(attend, get_interface(*a, **k))),
    ]
    helpers: dict[str, Callable[..., Any]] = {
        "get_vision_position_ids": _patch_positions,
        "get_vision_window_index": _windows,
    }
    for file in {sys.modules[type(module).__module__] for module in root.modules()}:
        changes += [(file, name, partial(helper, patches)) for name, helper in helpers.items() if hasattr(file, name)]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(replaced(*change))
        yield


def _is_of_images(tensor: Tensor, rank: int) -> bool:
    """Whether it has an entry for each image: a length, or a matrix of features."""
    return tensor.ndim == rank and isinstance(tensor.shape[0], torch.SymInt)


def _repeated(plain: Callable[..., Tensor], values: Tensor, counts: Any, *more: Any, **keywords: Any) -> Tensor:
    if not (isinstance(counts, Tensor) and values.ndim == counts.ndim == 1):
        return plain(values, counts, *more, **keywords)
    return values[owners(counts, total_of(counts))[0]]


def _patch_positions(
    patches: Any, grid_thw: Tensor, spatial_merge_size: int, include_temporal: bool = False, **_: Any
) -> Tensor:
    """Each patch's row and column. Those that are merged into one token come together."""
    side, (image, place) = spatial_merge_size, owners(grid_thw[:, 0] * grid_thw[:, 1] * grid_thw[:, 2], patches)
    area, across = (grid_thw[:, 1] * grid_thw[:, 2])[image], grid_thw[:, 2][image] // side
    block, inner = place % area // side**2, place % side**2
    parts = [block // across * side + inner // side, block % across * side + inner % side]
    return torch.stack([place // area, *parts] if include_temporal else parts, 1)


def _windows(
    patches: Any, grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any
) -> tuple[Tensor, Tensor]:
    """The order that brings each window's tokens together, and where the windows end. Most of those are empty."""
    unit, side = spatial_merge_size**2, window_size // spatial_merge_size // patch_size
    area, across, total = grid_thw[:, 1] * grid_thw[:, 2] // unit, grid_thw[:, 2] // spatial_merge_size, patches // unit
    (image, place), tokens = owners(grid_thw[:, 0] * area, total), torch.arange(total)
    place, across = place % area[image], across[image]
    corner = tokens - place // across % side * across - place % across % side  # the first token of its window
    sizes = (corner[:, None] == tokens).long().sum(0) * unit
    return (corner * total + tokens).argsort(), torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
