"""The second opinion on a multimodal model: a client of its three graphs, with four images of new sizes."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.image_processing_utils import select_best_resolution

from benchmarks.coverage.sessions import CACHE, Arrays, as_past, call, run, session

_GRIDS = np.array([[4, 2], [2, 6], [4, 4], [6, 6]])  # in blocks of patches
_MODEL_NAMES = {
    "grid_thw": "image_grid_thw",
    "pixel_position_ids": "image_position_ids",
    "audio_values": "input_features",
}


def three_graphs(model: Any, folder: Path) -> Arrays:
    kind = "image" if (folder / "vision_encoder.onnx").exists() else "audio"
    encoder = session(folder / ("vision_encoder.onnx" if kind == "image" else "audio_encoder.onnx"))
    table, decoder = session(folder / "embed_tokens.onnx"), session(folder / "decoder_model_merged.onnx")
    media = _media(model.config, {_MODEL_NAMES.get(each.name, each.name): each for each in encoder.get_inputs()})
    [features] = run(encoder, media | {theirs: media.get(ours) for theirs, ours in _MODEL_NAMES.items()}).values()

    placeholder = getattr(model.config, f"{kind}_token_id")
    counts = _GRIDS.prod(1) if "image_grid_thw" in media else [len(features)]
    tokens = np.array([[token for count in counts for token in (7, *[placeholder] * count, 9)] + [11, 12, 13]])
    is_media, prompt = tokens == placeholder, tokens.shape[1] - 1
    types = np.arange(tokens.shape[1])[None] >= prompt if "paligemma" in model.config.model_type else is_media
    text = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    taken = inspect.signature(model.forward).parameters
    text |= {name: types.astype(np.int64) for name in ("token_type_ids", "mm_token_type_ids") if name in taken}
    desired = call(model, text | media)["logits"]

    by_token = run(table, text) | {"token_type_ids": is_media.astype(np.int64)}
    by_token["inputs_embeds"][is_media] = features
    positions = np.arange(tokens.shape[1])[None]
    if "image_grid_thw" in media:
        given = {name: torch.tensor(each) for name, each in text.items()}
        positions = model.model.get_rope_index(**given, image_grid_thw=torch.tensor(media["image_grid_thw"]))[0].numpy()
    shapes = {each.name: each.shape[1:] for each in decoder.get_inputs() if CACHE.match(each.name)}
    cache = {
        name: np.zeros((1, *(x if isinstance(x, int) else 0 for x in shape)), np.float32)
        for name, shape in shapes.items()
    }
    logits = []
    for span in (slice(0, prompt), slice(prompt, prompt + 1)):
        step = {name: each[:, span] for name, each in by_token.items()} | {"position_ids": positions[..., span]}
        results = run(decoder, step | cache | {"attention_mask": text["attention_mask"][:, : span.stop]})
        cache = as_past(results)
        logits.append(results["logits"])
    return {"logits": (np.concatenate(logits, 1), desired)}


def _media(config: Any, ports: dict[str, Any]) -> Arrays:
    """The model's inputs, by what the encoder declares."""
    tower, sizes, arrays = getattr(config, "vision_config", None), {"batch_size": 1}, {}
    names = ("spatial_merge_size", "downsample_factor", "pooling_kernel_size")
    grids = _GRIDS * next((getattr(part, name) for part in (tower, config) for name in names if hasattr(part, name)), 1)
    areas, values = grids.prod(1), next(iter(ports.values()))
    if "image_grid_thw" in ports:
        sizes["num_patches"], arrays["image_grid_thw"] = areas.sum(), np.insert(grids, 0, 1, axis=1)
    elif "num_patches" in values.shape:
        sizes["num_patches"], index = areas.max(), np.arange(areas.max())
        is_real, places = index < areas[:, None], np.stack([index % grids[:, 1:], index // grids[:, 1:]], -1)
        offered = {"spatial_shapes": grids, "pixel_attention_mask": is_real * 1}
        offered["image_position_ids"] = np.where(is_real[..., None], places, -1)
        arrays = {name: each for name, each in offered.items() if name in ports}
    elif "height" in values.shape:
        sizes["height"], sizes["width"] = sides = grids[1] * tower.patch_size
        arrays["image_sizes"] = np.tile(sides, (len(grids), 1))
    elif "image_sizes" in ports:
        arrays["image_sizes"], sizes["batch_size"] = _GRIDS * 23, len(grids)
        best = (select_best_resolution(size, config.image_grid_pinpoints) for size in _GRIDS * 23)
        sizes["num_tiles"] = 1 + max(map(np.prod, best)) // tower.image_size**2
    generator = np.random.default_rng(0)
    for name, port in ports.items():
        shape = [axis if isinstance(axis, int) else sizes.get(axis, len(grids)) for axis in port.shape]
        made = generator.normal(size=shape) if "float" in port.type else np.ones(shape)
        arrays.setdefault(name, made.astype(np.float32 if "float" in port.type else port.type[len("tensor(") : -1]))
    return arrays
