"""The real photographs and speech that ship in `data/`, where CREDITS.md names their sources."""

import wave
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxproof.core.case import Audio, AudioSample, ImageSample

DATA = Path(__file__).with_name("data")
_SIDE = 256
# The square's share of the shorter side, and its place from left to right and top to bottom.
_CROPS = ((1.0, 0.5, 0.5), (0.9, 0.3, 0.0), (0.8, 0.7, 0.4), (0.7, 0.45, 0.6), (0.5, 0.4, 0.0), (0.5, 1.0, 1.0))
_PIECES, _PIECE_SECONDS = 4, 1.5


def photographs(views: Mapping[str, int]) -> Iterator[ImageSample]:
    """So many square crops of each, every other one mirrored. They have one size, so that they can share a batch."""
    from PIL import Image, ImageOps  # most runs do without Pillow

    for name, count in views.items():
        with Image.open(DATA / f"{name}.jpg") as file:
            whole = file.convert("RGB")
        for index, (share, across, down) in enumerate(_CROPS[:count]):
            side = share * min(whole.size)
            left, top = across * (whole.width - side), down * (whole.height - side)
            view = whole.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
            yield ImageSample(f"built_in_{name}_{index}", np.array(ImageOps.mirror(view) if index % 2 else view))


def speech(names: Sequence[str], *, in_pieces: bool) -> Iterator[AudioSample]:
    """Each clip whole, or as a few pieces from its start to its end."""
    for name in names:
        with wave.open(str(DATA / f"{name}.wav")) as file:
            rate, frames = file.getframerate(), file.readframes(file.getnframes())
        whole = np.frombuffer(frames, np.int16).astype(np.float32) / 2**15
        if not in_pieces:
            yield AudioSample(f"built_in_{name}", Audio(whole, rate))
            continue
        length = int(_PIECE_SECONDS * rate)
        for index, start in enumerate(np.linspace(0, len(whole) - length, _PIECES, dtype=int)):
            yield AudioSample(f"built_in_{name}_{index}", Audio(whole[start : start + length], rate))
