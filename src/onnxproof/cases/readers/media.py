"""Images as a viewer shows them (upright, in RGB, with white behind whatever is transparent), and audio in mono."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageOps

from onnxproof.cases.readers.intake import Intake, require_content
from onnxproof.core.case import Array, Audio, AudioSample, ImageSample
from onnxproof.core.errors import OnnxproofError, first_line

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".rf64", ".w64")
_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_PIXELS = 64_000_000
_MOST_ELONGATION = 100  # processors enlarge the short side, and the long one with it
_RATES = range(1000, 768_001)
_MOST_SECONDS = 120
_UNKNOWN_LENGTH = 0x7FFF0000  # programs that write to a pipe declare this much, or more
_LOUDEST = 16  # floats may overshoot 1 a little; far beyond, they are on another scale
_AUDIO_ADVICE = "Save it again as 16-bit WAV or FLAC."


def reserve_image(path: Path, intake: Intake) -> None:
    """Reads the header only, so that a folder that is too large is refused before any of it is decoded."""
    with _opened(path) as image:
        intake.reserve(path, 3 * image.width * image.height)


def read_image(path: Path, name: str, intake: Intake) -> None:
    intake.add(path, ImageSample(name, decoded_image(path)))


def decoded_image(path: Path) -> Array:
    with _opened(path) as image:
        # Pillow opens a 16-bit PGM in its 32-bit mode.
        has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        return np.asarray(_rgb(_in_8_bits(ImageOps.exif_transpose(image), has_16_bits)))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    require_content(path)
    too_large = OnnxproofError(f"{path} has over {_MOST_PIXELS:,} pixels. Scale it down.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_IMAGE_FORMATS) as image,
        ):
            if image.width * image.height > _MOST_PIXELS:
                raise too_large
            if max(image.size) > _MOST_ELONGATION * min(image.size):
                raise OnnxproofError(f"{path} has one side over {_MOST_ELONGATION} times the other. Crop it.")
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except OnnxproofError:
        raise
    except Exception as error:  # damage surfaces as anything from SyntaxError to struct.error
        advice = "Save it again as PNG or JPEG."
        raise OnnxproofError(f"{path} cannot be read as an image ({first_line(error, 120)}). {advice}") from error


def _in_8_bits(image: Image.Image, has_16_bits: bool) -> Image.Image:
    """Pillow's own conversion cuts deeper levels off at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image)
    if has_16_bits:
        grey = np.where(levels == image.info.get("transparency"), 255, levels >> 8)
    elif ((levels >= 0) & (levels <= 255)).all():
        grey = np.rint(levels * 255 if levels.max() <= 1 else levels)
    else:
        raise ValueError("its 32-bit values have no fixed scale, and lie outside 0 to 255")
    return Image.fromarray(grey.astype(np.uint8))


def _rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_audio(path: Path, name: str, intake: Intake) -> None:
    intake.add(path, AudioSample(name, decoded_audio(path, intake)))


def decoded_audio(path: Path, intake: Intake) -> Audio:
    require_content(path)
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            rate = sound.samplerate
            if rate not in _RATES:
                raise OnnxproofError(f"{path} declares {rate} Hz. {_AUDIO_ADVICE}")
            frames = min(sound.frames, _MOST_SECONDS * rate + 1)  # a stream's header need not know its length
            intake.reserve(path, 4 * frames * sound.channels)
            values = sound.read(frames, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise OnnxproofError(f"{path} cannot be read as audio ({cause}). {_AUDIO_ADVICE}") from error
    if _is_cut_short(path):
        raise OnnxproofError(f"{path} is cut short: it is smaller than its header says. Copy it again.")
    if not len(values):
        raise OnnxproofError(f"{path} holds no audio. {_AUDIO_ADVICE}")
    if len(values) > _MOST_SECONDS * rate:
        raise OnnxproofError(f"{path} lasts over {_MOST_SECONDS} seconds. Give a part of it.")
    if not (np.abs(values) <= _LOUDEST).all():
        raise OnnxproofError(f"{path} holds values that are NaN, or far outside -1 to 1. {_AUDIO_ADVICE}")
    return Audio(values.mean(axis=1).clip(-1, 1), rate)


def _is_cut_short(path: Path) -> bool:
    """libsndfile reads such a WAV file as far as it goes."""
    with path.open("rb") as file:
        mark, declared = file.read(4), int.from_bytes(file.read(4), "little")
    return mark == b"RIFF" and path.stat().st_size < declared < _UNKNOWN_LENGTH
