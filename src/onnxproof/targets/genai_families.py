"""The vision-language models that onnxruntime-genai runs. It has code for each family, and no generic one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.tasks import LANGUAGE_MODEL_ALONE

Settings = Mapping[str, Any]
Steps = dict[str, dict[str, Any]]  # the operations of genai's image processor, in order, with their attributes
INTERPOLATIONS = {0: "NEAREST", 1: "LANCZOS", 2: "LINEAR", 3: "CUBIC"}  # by Pillow's numbers
_CHANNELS_FIRST: Steps = {"Permute3D": {"dims": [2, 0, 1]}}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


@dataclass(frozen=True)
class Family:
    """`types` gives genai's name for each of transformers' model types, and `defaults` is what their configs may omit.

    From the image processor's settings and the config's patch sizes, `sizing` gives the attributes of the resize, and
    the steps that come last. `limits` says what is not as in transformers, and why.
    """

    types: Mapping[str, str]
    defaults: Settings
    sizing: Callable[[Settings], tuple[dict[str, Any], Steps]]
    limits: Mapping[str, str]
    tokens: Mapping[str, int] = field(default_factory=dict)  # by which genai finds the images, with their defaults
    patches: Mapping[str, int] = field(default_factory=dict)

    def patch_sizes(self, config: Settings) -> dict[str, int]:
        stated = {**config, **(config.get("vision_config") or {})}
        return {key: stated.get(key) or usual for key, usual in self.patches.items()}

    def token_ids(self, config: Settings) -> dict[str, int]:
        return {key: usual if config.get(key) is None else config[key] for key, usual in self.tokens.items()}

    def steps(self, processor: Settings, config: Settings) -> Steps:
        """What does the work of the checkpoint's image processor, as nearly as genai can."""
        given = {key: value for key, value in processor.items() if value is not None}
        settings = {**self.defaults, **given, **self.patch_sizes(config)}
        resize, last = self.sizing(settings)
        factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize", True) else (0, 1)
        return {
            "DecodeImage": {"color_space": "RGB"},
            "Resize": resize | {"interpolation": INTERPOLATIONS.get(settings["resample"], "CUBIC")},
            "Rescale": {"rescale_factor": float(factor)},
            "Normalize": {"mean": _by_channel(mean), "std": _by_channel(std)},
            **last,
        }


def _by_channel(value: float | list[float]) -> list[float]:
    return [float(each) for each in (value if isinstance(value, list | tuple) else [value] * 3)]


def _to_one_size(settings: Settings) -> tuple[dict[str, Any], Steps]:
    size = settings["size"]
    height, width = (size, size) if isinstance(size, int) else (size["height"], size["width"])
    return {"height": height, "width": width, "keep_aspect_ratio": 0}, _CHANNELS_FIRST


def _to_whole_blocks(settings: Settings, fewest: int, most: int) -> dict[str, Any]:
    blocks = {"patch_size": settings["patch_size"], "merge_size": settings["spatial_merge_size"]}
    return {"smart_resize": 1, "keep_aspect_ratio": 0, "min_pixels": fewest, "max_pixels": most, **blocks}


def _to_patches(settings: Settings) -> tuple[dict[str, Any], Steps]:
    size = settings["size"]
    bounds = (("min_pixels", "shortest_edge", 56**2), ("max_pixels", "longest_edge", 1280 * 28**2))
    fewest, most = (settings.get(older) or size.get(key) or size.get(older) or usual for older, key, usual in bounds)
    resize = _to_whole_blocks(settings, fewest, most)
    patches = {key: resize[key] for key in ("patch_size", "merge_size")}
    return resize, {"PatchImage": patches | {"temporal_patch_size": settings["temporal_patch_size"]}}


def _to_own_size(settings: Settings) -> tuple[dict[str, Any], Steps]:
    block = settings["patch_size"] * settings["spatial_merge_size"]
    resize = _to_whole_blocks(settings, block**2, settings["size"]["longest_edge"] ** 2)
    return resize, {**_CHANNELS_FIRST, "PixtralImageSizes": {}}


_QWEN_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")
FAMILIES = (
    Family(
        {"gemma3": "gemma3"},
        {"image_mean": 0.5, "image_std": 0.5, "resample": 2, "size": 224},
        _to_one_size,
        {
            "pan and scan": "it has none, and gives each image 256 tokens",
            "several images in a prompt": "it counts only the first, so set num_image_tokens in its result to the sum",
        },
    ),
    Family(
        {"qwen2_vl": "qwen2_5_vl", "qwen3_vl_moe": "qwen3_vl", **{name: name for name in _QWEN_TYPES}},
        _CLIP | {"resample": 3, "size": {}, "temporal_patch_size": 2},
        _to_patches,
        {"a side of a whole number of blocks and a half": "it rounds up, and transformers to an even number"},
        tokens={"image_token_id": 151655, "video_token_id": 151656, "vision_start_token_id": 151652},
        patches={"patch_size": 14, "spatial_merge_size": 2},
    ),
    Family(
        {"mistral3": "mistral3"},
        _CLIP | {"resample": 3, "size": {"longest_edge": 1024}},
        _to_own_size,
        {
            "a side that is no whole number of blocks": "it rounds to the nearest, and transformers rounds up",
            "a side beyond the longest_edge": "it limits the area, and transformers the longer side",
        },
        patches={"patch_size": 14, "spatial_merge_size": 2},
    ),
)


def family_of(config: Settings) -> Family | None:
    return next((each for each in FAMILIES if config.get("model_type") in each.types), None)


def require_family(config: Settings) -> Family:
    if family := family_of(config):
        return family
    known = ", ".join(sorted(name for each in FAMILIES for name in each.types))
    raise OnnxproofError(
        f"onnxruntime-genai needs code of its own for each multimodal family. --layout genai is for {known}, and this "
        f"model is {config.get('model_type')}. Use --layout optimum or hub. With this layout, {LANGUAGE_MODEL_ALONE}"
    )
