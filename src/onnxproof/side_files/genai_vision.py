"""What genai_config.json says of images: its type, tokens and sizes, and the image processor that it names."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxproof.core.graph_names import GENAI_CONFIG, file_for_genai
from onnxproof.core.text import some_of
from onnxproof.side_files.comparison import Comparison, Failure, attempt, setting_differences, shown
from onnxproof.side_files.folder import CONFIG
from onnxproof.targets.genai_families import FAMILIES, Family, Steps, family_of

_DEFAULT_FILE = "processor_config.json"
_WHAT = "onnxruntime-genai's image processor"
_DEFAULT_PATCHES = {"patch_size": 14, "spatial_merge_size": 2}
_CLIP = {"mean": [0.48145466, 0.4578275, 0.40821073], "std": [0.26862954, 0.26130258, 0.27577711]}
_DEFAULTS: Steps = {
    "Resize": {"interpolation": "CUBIC", "min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2},
    "Rescale": {"rescale_factor": 1 / 255},
    "Normalize": _CLIP,
    "PatchImage": {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2},
}
# Each of these changes only how sharp the picture is.
_OF_RESOLUTION = ("interpolation", "min_pixels", "max_pixels")
_ROUNDING_IN_PRINT = 2e-3


def wrong_vision_settings(comparison: Comparison, model: Mapping[str, Any]) -> Iterator[str]:
    config = comparison.original.json(CONFIG)
    if not (family := family_of(config)):
        return
    others = {name for each in FAMILIES if each is not family for name in each.types.values()}
    if model["type"] in {*others, "decoder"}:
        yield f"the type {shown(model['type'])} where the original is {family.types[config['model_type']]}"
    tokens = {key: value for key, value in family.token_ids(config).items() if key != "video_token_id"}
    yield from setting_differences(tokens, model)
    # With PatchImage, genai does not read the patch size from here.
    sizes = {key: size for key, size in family.patch_sizes(config).items() if key != "patch_size" or not tokens}
    yield from setting_differences(sizes, _DEFAULT_PATCHES | model["vision"])


def compare_image_processor(comparison: Comparison, genai: Mapping[str, Any]) -> None:
    """By its settings, since genai runs it only together with the whole model."""
    config, file = comparison.original.json(CONFIG), file_for_genai(genai, "vision", "config_filename") or _DEFAULT_FILE
    settings = attempt(lambda: comparison.original.loaded("images").to_dict())
    if not (family := family_of(config)):
        comparison.leave_out(_WHAT, f"onnxproof does not know its steps for {config.get('model_type')}")
    elif isinstance(settings, Failure):
        comparison.leave_out(_WHAT, "the original has none, so give genai the arrays as named tensors")
    elif file not in comparison.copy:
        problem = f"names the image processor {shown(file)}, which is not in the folder"
        comparison.fault(GENAI_CONFIG, problem, "Build the folder again.")
    elif isinstance(failure := attempt(_compare_steps, comparison, file, family, settings), Failure):
        comparison.fault(file, f"is no config for {_WHAT}: {failure.cause}", "Build the folder again.")
    for what, why in family.limits.items() if family else ():
        comparison.leave_out(f"{what} in {_WHAT}", why)


def _compare_steps(comparison: Comparison, file: str, family: Family, settings: Mapping[str, Any]) -> None:
    operations = [each["operation"] for each in comparison.copy.json(file)["processor"]["transforms"]]
    actual = {each["type"]: _DEFAULTS.get(each["type"], {}) | each.get("attrs", {}) for each in operations}
    expected = family.steps(settings, comparison.original.json(CONFIG))
    faults, remarks = [f"no {kind}" for kind in expected if kind not in actual], list[str]()
    for kind in (kind for kind in expected if kind in actual):
        for key, value in expected[kind].items():
            if key not in ("color_space", "keep_aspect_ratio") and not _is_near(value, actual[kind].get(key)):
                (remarks if key in _OF_RESOLUTION else faults).extend(setting_differences({key: value}, actual[kind]))
    # Its decoder gives red first, and each of these turns the channels round.
    is_turned_back = any(actual.get("Normalize", {}).get(flag) for flag in ("qwen2_5_vl", "qwen3_vl"))
    if ("ConvertRGB" in actual) != is_turned_back:
        faults.append("steps that leave red and blue swapped")
    if faults:
        comparison.fault(file, f"has {some_of(faults)}", "Correct it, or build the folder again.")
    if remarks:
        comparison.remark(file, f"resizes images in another way: it has {some_of(remarks)}")


def _is_near(expected: Any, actual: Any) -> bool:
    if isinstance(expected, str | int) or actual is None:
        return bool(expected == actual)
    return np.shape(actual) == np.shape(expected) and bool(np.allclose(actual, expected, _ROUNDING_IN_PRINT, 0))
