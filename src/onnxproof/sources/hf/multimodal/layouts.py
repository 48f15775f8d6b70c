"""The ways in which processors lay images and audio out as arrays, and generated arrays in each. The model picks."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from onnxproof.cases.media_probes import LARGE, TALL, USUAL, WIDE, Rows, Size
from onnxproof.core.case import Array, Arrays
from onnxproof.core.signature import Input, Role
from onnxproof.core.tasks import MediaKind

Values = Callable[[tuple[int, ...]], Array]  # one image or clip of that shape
_TILES = {USUAL: 1, WIDE: 2, TALL: 1, LARGE: 5}
_SHARE_OF_CLIP = {USUAL: 0.3, WIDE: 1.0, TALL: 0.55, LARGE: 0.9}
_SIDE_IF_UNSTATED = 768  # Gemma 3n's, whose tower is timm's
_AUDIO_MASKS = ("feature_attention_mask", "input_features_mask")


@dataclass(frozen=True)
class Layout:
    """`make` gives the arrays of `inputs`, in their order. If it `counts_rows`, an image's tokens depend on its row."""

    inputs: tuple[Input, ...]
    make: Callable[[Rows, Values], tuple[Any, ...]]
    cropped_by: str | None = None
    counts_rows: bool = False

    def arrays(self, rows: Rows, seed: int) -> Arrays:
        generator = np.random.default_rng([seed, *chain.from_iterable(_items(rows))])

        def values(shape: tuple[int, ...]) -> Array:
            """With a level of its own, since noise alone would make all images much alike."""
            return generator.uniform(-0.7, 0.7) + generator.random(shape, np.float32) * 1.4 - 0.7

        made = zip(self.inputs, self.make(rows, values), strict=True)
        return {spec.name: np.asarray(array, spec.dtype) for spec, array in made}


def layouts(kind: MediaKind, config: Any, parameters: Collection[str], sample: Arrays) -> Iterator[Layout]:
    """The likeliest first. `parameters` are those of `forward`, and `sample` is from the processor, if there is one."""
    if kind == "audio":
        yield from _of_audio(getattr(config, "audio_config", None) or config.encoder_config, parameters)
        return
    tower, given = config.vision_config, sample.get("pixel_values")
    channels = _setting(tower, "num_channels", "in_channels", "in_chans") or 3
    patch = _setting(tower, "patch_size") or 1
    if "image_grid_thw" in parameters:
        frames = _setting(tower, "temporal_patch_size") or 1
        merged = _setting(tower, "spatial_merge_size") or 1
        shapes = [(channels * frames * patch**2,), (channels * patch**2,), (channels, patch, patch)]
        for shape in dict.fromkeys(shapes if given is None else [given.shape[1:]]):
            grid = _integers("image_grid_thw", "num_images", 3)
            yield Layout((_pixels("num_patches", *shape), grid), partial(_packed, shape, merged))
        return
    in_rows = _pixels("num_images", "num_patches", channels * patch**2)
    if "spatial_shapes" in parameters:
        mask = _integers("pixel_attention_mask", "num_images", "num_patches", role="mask")
        inputs = in_rows, mask, _integers("spatial_shapes", "num_images", 2)
        yield Layout(inputs, partial(_masked_patches, channels * patch**2, _setting(config, "downsample_factor") or 1))
    elif "image_position_ids" in parameters:
        places, pooled = _integers("image_position_ids", "num_images", "num_patches", 2), tower.pooling_kernel_size
        yield Layout((in_rows, places), partial(_placed_patches, channels * patch**2, pooled))
    elif "image_sizes" in parameters and getattr(tower, "rope_parameters", None):
        sized = _pixels("num_images", channels, "height", "width"), _integers("image_sizes", "num_images", 2)
        block = patch * (_setting(config, "spatial_merge_size") or 1)
        yield Layout(sized, partial(_padded, channels, block), cropped_by="image_sizes")
    else:
        side = _setting(tower, "image_size") or _SIDE_IF_UNSTATED
        yield from _of_one_size(config, parameters, (channels, side, side) if given is None else given.shape[-3:])


def _of_one_size(config: Any, parameters: Collection[str], tile: tuple[int, ...]) -> Iterator[Layout]:
    if pinpoints := getattr(config, "image_grid_pinpoints", None):
        inputs = _pixels("num_images", "num_tiles", *tile), _integers("image_sizes", "num_images", 2)
        by_row = [_integers(name, "batch_size") for name in ["batch_num_images"] if name in parameters]
        yield Layout(
            (*inputs, *by_row), partial(_any_resolution, tile, pinpoints, bool(by_row)), counts_rows=bool(by_row)
        )
    if "pixel_attention_mask" in parameters:
        mask = Input("pixel_attention_mask", "bool", "mask", ("batch_size", "num_tiles", *tile[1:]))
        yield Layout((_pixels("batch_size", "num_tiles", *tile), mask), partial(_tiles_by_row, tile))
    for shape in (tile, (1, *tile)):
        yield Layout((_pixels("num_images", *shape),), partial(_stacked, shape))


def _of_audio(tower: Any, parameters: Collection[str]) -> Iterator[Layout]:
    bins = _setting(tower, "num_mel_bins", "input_dim") or 128
    positions = _setting(tower, "max_source_positions", "max_position_embeddings") or 100
    for frames, shape in ((2 * positions, (bins, 2 * positions)), (positions, (positions, bins))):
        is_fixed = shape[0] == bins
        features = Input(
            "input_features", "float32", "values", ("num_clips", *(shape if is_fixed else ("frames", bins)))
        )
        for name in (name for name in _AUDIO_MASKS if name in parameters):
            mask = Input(name, "int64" if is_fixed else "bool", "mask", ("num_clips", frames if is_fixed else "frames"))
            yield Layout((features, mask), partial(_masked_clips, shape, frames))
        yield Layout((features,), partial(_stacked, shape))


def _setting(config: Any, *names: str) -> int | None:
    value = next(filter(None, (getattr(config, name, None) for name in names)), None)
    return value[0] if isinstance(value, list | tuple) else value


def _pixels(*shape: int | str) -> Input:
    return Input("pixel_values", "float32", "pixels", shape)


def _integers(name: str, *shape: int | str, role: Role = "positions") -> Input:
    return Input(name, "int64", role, shape)


def _items(rows: Rows, block: int = 1) -> list[Size]:
    return [(height * block, width * block) for row in rows for height, width in row]


def _stack(arrays: list[Array], filler: int = 0) -> Array:
    """With each padded to the largest, at the end of every axis."""
    shape = np.max([each.shape for each in arrays], axis=0)
    return np.stack([np.pad(x, [(0, more) for more in shape - x.shape], constant_values=filler) for x in arrays])


def _stacked(shape: tuple[int, ...], rows: Rows, values: Values) -> tuple[Any, ...]:
    return ([values(shape) for _ in _items(rows)],)


def _packed(patch: tuple[int, ...], block: int, rows: Rows, values: Values) -> tuple[Any, ...]:
    grids = _items(rows, block)
    return np.concatenate([values((height * width, *patch)) for height, width in grids]), [(1, *x) for x in grids]


def _masked_patches(size: int, block: int, rows: Rows, values: Values) -> tuple[Any, ...]:
    grids = _items(rows, block)
    patches = [values((height * width, size)) for height, width in grids]
    return _stack(patches), _stack([np.ones(len(each)) for each in patches]), grids


def _placed_patches(size: int, block: int, rows: Rows, values: Values) -> tuple[Any, ...]:
    places = [np.indices(grid)[::-1].reshape(2, -1).T for grid in _items(rows, block)]
    return _stack([values((len(each), size)) for each in places]), _stack(places, -1)


def _padded(channels: int, block: int, rows: Rows, values: Values) -> tuple[Any, ...]:
    sizes = _items(rows, block)
    return _stack([values((channels, *size)) for size in sizes]), sizes


def _any_resolution(
    tile: tuple[int, ...], pinpoints: list[list[int]], counts_rows: bool, rows: Rows, values: Values
) -> tuple[Any, ...]:
    """Each image whole, then as the tiles of its best resolution. A model that `counts_rows` tiles only sole images."""
    from transformers.image_processing_utils import select_best_resolution

    sizes = _items(rows, tile[-1] // 4 + 1)
    tiled = [len(row) == 1 or not counts_rows for row in rows for _ in row]
    areas = np.prod([select_best_resolution(size, pinpoints) for size in sizes], 1) * tiled
    pixels = _stack([np.stack([values(tile) for _ in range(1 + area // tile[-1] ** 2)]) for area in areas])
    return pixels, sizes, *[list(map(len, rows))] * counts_rows


def _tiles_by_row(tile: tuple[int, ...], rows: Rows, values: Values) -> tuple[Any, ...]:
    """A row is filled up with tiles of zeros. A tall or a wide image leaves part of its tiles as padding."""
    pixels, masks = [], []
    for row in rows:
        sizes = [size for size in row for _ in range(_TILES[size])]
        masks.append(mask := np.ones((len(sizes), *tile[1:]), bool))
        mask[[size == TALL for size in sizes], :, tile[2] * 5 // 8 :] = False
        mask[[size == WIDE for size in sizes], tile[1] * 5 // 8 :] = False
        pixels.append(np.reshape([values(tile) for _ in sizes], (-1, *tile)) * mask[:, None])
    return _stack(pixels), _stack(masks)


def _masked_clips(shape: tuple[int, ...], frames: int, rows: Rows, values: Values) -> tuple[Any, ...]:
    return *_stacked(shape, rows, values), [np.arange(frames) < frames * _SHARE_OF_CLIP[each] for each in _items(rows)]
