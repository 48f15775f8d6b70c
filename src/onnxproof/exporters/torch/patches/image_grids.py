"""Parts of multimodal models that treat each image by its own size, as arithmetic on the indices of all at once."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from onnxproof.exporters.torch.patches.runs import owners, same_run_bias, total_of
from onnxproof.sources.pytorch.private_api import replaced

_TOLERATED_EXCESS = 1.1


def images_of_one_size(tower: Any, pixel_values: Tensor, image_sizes: Tensor, **keywords: Any) -> Any:
    """Pixtral's tower, for images that fill `pixel_values`."""
    grids = tower.patch_conv(pixel_values)
    count, channels, height, width = grids.shape
    patches = tower.ln_pre(grids.permute(0, 2, 3, 1).reshape(1, -1, channels))
    place = torch.arange(count * height * width) % (height * width)
    angles = tower.rotary_emb(patches, torch.stack([place // width, place % width], 1))
    bias = same_run_bias(torch.full((count,), height * width), count * height * width)
    states = [patches]
    for layer in tower.transformer.layers:
        states.append(layer(states[-1], bias, position_embeddings=angles))
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    return BaseModelOutputWithPooling(last_hidden_state=states[-1], hidden_states=tuple(states))


def merged_patches(merger: Any, image_features: Tensor, image_sizes: Tensor) -> Tensor:
    """Each block of patches as one row, with the values of a channel together."""
    side, grids = merger.spatial_merge_size, image_sizes // merger.patch_size
    image, place = owners(grids[:, 0] * grids[:, 1] // side**2, image_features.shape[0] // side**2)
    width = grids[:, 1][image]
    corner = (torch.arange(image.shape[0]) - place) * side**2
    corner += place // (width // side) * side * width + place % (width // side) * side
    inner = torch.arange(side**2)
    blocks = image_features[corner[:, None] + inner // side * width[:, None] + inner % side]
    merged: Tensor = merger.merging_layer(blocks.transpose(1, 2).flatten(1))
    return merged[None]  # the model squeezes that axis, and a graph cannot squeeze only sometimes


def any_resolution(
    joint: Any, pixel_values: Tensor, image_sizes: Tensor, batch_num_images: Tensor | None = None, **keywords: Any
) -> Any:
    """LLaVA-NeXT's features: each image whole, then its tiles as one grid, unpadded, with an end to each row.

    OneVision tiles only an image that is alone in its row, and scales a large grid down.
    """
    tiles = _best_resolutions(image_sizes, joint.config.image_grid_pinpoints) // pixel_values.shape[-1]
    if batch_num_images is not None:
        tiles = tiles * (batch_num_images == 1).long()[owners(batch_num_images, tiles.shape[0])[0], None]
    counts = 1 + tiles[:, 0] * tiles[:, 1]
    real = pixel_values[torch.arange(pixel_values.shape[1]) < counts[:, None]]
    # With no sizes to loop over, the model's own method stops short at the features of every tile.
    with replaced(torch, "split", lambda whole, *_, **__: whole), replaced(joint, "pack_image_features", _unpacked):
        result = type(joint).get_image_features(joint, real, image_sizes=[], **keywords)
    features, area = result.pooler_output.flatten(0, 1), result.pooler_output.shape[1]
    side, margins = isqrt(area), _margins(image_sizes, tiles * isqrt(area))
    kept = tiles * side - 2 * margins
    most_tiles = getattr(joint.config, "vision_aspect_ratio", "").rpartition("_")[2]
    final = _scaled_down(kept, int(most_tiles) * area) if most_tiles else kept
    lengths = area + final[:, 0].clamp(min=1) * (final[:, 1] + 1)
    image, place = owners(lengths, total_of(lengths))
    width, in_grid, start = final[:, 1][image], (place - area).clamp(min=0), (counts.cumsum(0) - counts)[image] * area
    cell, ends_row = torch.stack([in_grid // (width + 1), in_grid % (width + 1)], 1), in_grid % (width + 1) == width

    def at(cells: Tensor) -> Tensor:
        row, column = (cells + margins[image]).unbind(1)
        index = (1 + row // side * tiles[:, 1][image] + column // side) * area + row % side * side + column % side
        picked: Tensor = features[start + torch.where(place < area, place, torch.where(ends_row, 0, index))]
        return picked

    rows = _bilinear(at, cell, kept[image], final[image]) if most_tiles else at(cell)
    result.pooler_output = torch.where((ends_row & (place >= area))[:, None], joint.image_newline, rows)
    return result


def _scaled_down(grids: Tensor, most: int) -> Tensor:
    ratio = (grids[:, :1].double() * grids[:, 1:].double() / most).sqrt()
    return torch.where(ratio > _TOLERATED_EXCESS, (grids.double() / ratio.clamp(min=1)).long(), grids)


def _bilinear(at: Callable[[Tensor], Tensor], cells: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """The values of `cells` in a grid that was resized from `before` to `after`."""
    source = ((cells + 0.5) * (before / after.clamp(min=1)) - 0.5).clamp(min=0)
    low = source.long()
    high, share = torch.minimum(low + 1, (before - 1).clamp(min=0)), source - low
    corners = [[at(torch.stack([rows[:, 0], columns[:, 1]], 1)) for columns in (low, high)] for rows in (low, high)]
    upper, lower = (left + (right - left) * share[:, 1:] for left, right in corners)
    return upper + (lower - upper) * share[:, :1]


def _unpacked(features: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    return features, None


def _best_resolutions(sizes: Tensor, pinpoints: list[list[int]]) -> Tensor:
    """For each image, the resolution that keeps most of it, and of those the smallest. Python decides in doubles."""
    offered, given = torch.tensor(pinpoints), sizes[:, None]
    scales = offered.double() / given.double()
    scaled = (given.double() * torch.minimum(scales[..., :1], scales[..., 1:])).long()
    kept = torch.minimum(scaled[..., 0] * scaled[..., 1], given[..., 0] * given[..., 1])
    areas = [height * width for height, width in pinpoints]
    return offered[(kept * (1 + max(areas)) - torch.tensor(areas)).double().argmax(1)]


def _margins(sizes: Tensor, grids: Tensor) -> Tensor:
    """The rows, and the columns, that are padding on each side of a grid."""
    return (grids - torch.minimum(grids, sizes * grids.flip(1) // sizes.flip(1))) // 2
