"""Image and audio processors, by the arrays that they make of pictures and sounds."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxproof.cases.samples import landscape, vowels
from onnxproof.core.case import Arrays, Audio, AudioSample, ImageSample
from onnxproof.core.text import some_of
from onnxproof.side_files.comparison import (
    Comparison,
    Failure,
    NotComparableError,
    Subject,
    attempt,
    setting_differences,
)
from onnxproof.side_files.folder import CONFIG, SideFolder

_ALONE, _COMBINED = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = re.compile(r"(pre)?processor_config\.json")
_PICTURE_SIZES = ((240, 272), (333, 150), (21, 30), (700, 1500))
_SOUNDS = ((1.5, 1.0), (0.4, 0.02), (4.0, 1.0))  # seconds and loudness
_MOST_USERS_SAMPLES = 16
_LARGEST_SHARE_OF_RANGE = 0.5 / 255  # half a grey level, so that statistics that were rounded in print pass
_TIMM_SETTINGS = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")


def _settings(folder: SideFolder) -> dict[str, Any]:
    combined = folder.json(_COMBINED)
    parts = (combined.get(key) for key in ("image_processor", "feature_extractor", "audio_processor"))
    return next((part for part in parts if isinstance(part, dict)), folder.json(_ALONE))


def _samples(comparison: Comparison, part: str) -> Iterator[tuple[str, Any]]:
    if part == "images":
        yield from ((f"a picture of {height} x {width}", landscape(height, width)) for height, width in _PICTURE_SIZES)
        users = [(each.source, each.image) for each in comparison.samples if isinstance(each, ImageSample)]
        yield from users[:_MOST_USERS_SAMPLES]
        return
    for seconds, loudness in _SOUNDS:
        sound = vowels(seconds)
        yield f"a sound of {seconds:g} s", replace(sound, wave=sound.wave * loudness)
    sounds = [(each.source, each.audio) for each in comparison.samples if isinstance(each, AudioSample)]
    yield from sounds[:_MOST_USERS_SAMPLES]


def _encode(folder: SideFolder, sample: Any) -> Arrays:
    if isinstance(sample, Audio):
        return folder.processors.encode_audio((sample,))
    return folder.processors.encode_images((sample,))


def _difference(comparison: Comparison, expected: Arrays, actual: Arrays) -> str | None:
    taken = {spec.name for spec in comparison.signature.inputs} | set(list(expected)[:1])
    for name, wanted in expected.items():
        if (found := actual.get(name)) is None:
            if name in taken:
                return f"no {name}, which the original gives"
        elif found.shape != wanted.shape:
            return f"{name} of the shape {list(found.shape)}, and the original {list(wanted.shape)}"
        elif wanted.size and wanted.dtype != object:
            values = wanted.astype(np.float64)
            if not (gap := np.abs(found - values).max()) <= _LARGEST_SHARE_OF_RANGE * np.ptp(values):
                return f"{name} up to {gap:.2g} from the original's, which span {np.ptp(values):.2g}"
    return None


def _compare(comparison: Comparison) -> str:
    original, copy = comparison.original, comparison.copy
    media = comparison.signature.media
    part = media.noun if media else "audio" if "sampling_rate" in _settings(original) else "images"
    expected_settings = json.loads(comparison.expected(lambda folder: folder.loaded(part)).to_json_string())
    results = [(name, sample, attempt(_encode, original, sample)) for name, sample in _samples(comparison, part)]
    usable = [(name, sample, arrays) for name, sample, arrays in results if not isinstance(arrays, Failure)]
    if not usable or _difference(comparison, usable[0][2], _encode(original, usable[0][1])):
        raise NotComparableError("the original's takes none of the samples, or is random")

    def problem(folder: SideFolder) -> str | None:
        if isinstance(processor := attempt(folder.loaded, part), Failure):
            return f"gives no processor in transformers. {processor.cause}"
        for name, sample, expected in usable:
            if isinstance(actual := attempt(_encode, folder, sample), Failure):
                return f"fails on {name}: {actual.cause}"
            if difference := _difference(comparison, expected, actual):
                causes = setting_differences(expected_settings, json.loads(processor.to_json_string()))
                return f"gives {name} {difference}" + (f": it has {some_of(causes, 2)}" if causes else "")
        return None

    # An old config leaves the processor's class to config.json. transformers.js reads only the older file.
    copy = copy if CONFIG in copy else copy.with_files_of(original, CONFIG)
    readings = {_ALONE: copy.without(_COMBINED)} if _ALONE in copy else {}
    readings |= {_COMBINED: copy} if _settings(copy.without(_ALONE)) else {}
    for file, folder in readings.items():
        is_as_in_original = len(readings) > 1 and file == _ALONE and copy.has_same(file, original)
        if not is_as_in_original and (found := problem(folder)):
            is_their_source = file in original and _settings(original) == _settings(original.without(_other(file)))
            advice = "" if is_their_source else f"Put the settings of the original's {_other(file)} there."
            comparison.fault(file, found, advice)
    return f"{len(usable)} {'sounds' if part == 'audio' else 'pictures'}"


def _other(file: str) -> str:
    return _COMBINED if file == _ALONE else _ALONE


def _timm_settings(folder: SideFolder) -> dict[str, Any]:
    config = folder.json(CONFIG)
    stated = config.get("pretrained_cfg", config if "architecture" in config else {})
    return {key: stated[key] for key in _TIMM_SETTINGS if key in stated}


PROCESSOR = Subject(
    "the processor", PROCESSOR_FILES, lambda folder: _ALONE in folder or bool(_settings(folder)), _compare
)
TIMM_PREPROCESSING = Subject(
    "timm's preprocessing",
    re.compile(r"config\.json"),
    lambda folder: bool(attempt(_timm_settings, folder)),
    lambda comparison: comparison.require_settings(CONFIG, *comparison.both(CONFIG, _timm_settings)),
)
