"""Images as a viewer shows them (upright, in RGB, with white behind whatever is transparent), and WAV files."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from onnxproof.cases.readers.intake import Intake, require_content
from onnxproof.core.case import Array, Audio, AudioSample, ImageSample
from onnxproof.core.errors import OnnxproofError, first_line

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_PIXELS = 64_000_000
_MOST_ELONGATION = 100  # processors enlarge the short side, and the long one with it
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_WIDTHS = {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}
_RATES = range(1000, 768_001)
_MOST_SECONDS = 120
_MOST_CHUNKS = 100
_UNKNOWN_LENGTH = 0x7FFF0000  # programs that write to a pipe declare this much, or more
_LOUDEST = 16  # floats may overshoot 1 a little; far beyond, they are on another scale
_WAV_ADVICE = "Save it again as 16-bit PCM WAV."


def reserve_image(path: Path, intake: Intake) -> None:
    """Reads the header only, so that a folder that is too large is refused before any of it is decoded."""
    with _opened(path) as image:
        intake.reserve(path, 3 * image.width * image.height)


def read_image(path: Path, name: str, intake: Intake) -> None:
    intake.add(path, ImageSample(name, decoded_image(path)))


def decoded_image(path: Path) -> Array:
    with _opened(path) as image:
        return np.asarray(_rgb(ImageOps.exif_transpose(image)))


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


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion cuts these off at 255
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
            raise ValueError("its 32-bit values have no fixed scale")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True)
class _WavFormat:
    code: int
    channels: int
    rate: int
    width: int  # bytes for one value


def read_audio(path: Path, name: str, intake: Intake) -> None:
    intake.add(path, AudioSample(name, decoded_audio(path, intake)))


def decoded_audio(path: Path, intake: Intake) -> Audio:
    """Reads the chunks itself, since the standard library's reader refuses floating-point files."""
    require_content(path)
    with path.open("rb") as file:
        form, declared = _seek_data(path, file)
        present = path.stat().st_size - file.tell()
        if present < declared < _UNKNOWN_LENGTH:
            raise OnnxproofError(f"{path} is cut short: {present} of {declared} bytes of audio. Copy it again.")
        frames = min(declared, present) // (form.channels * form.width)
        if not frames:
            raise OnnxproofError(f"{path} holds no audio. {_WAV_ADVICE}")
        if frames > _MOST_SECONDS * form.rate:
            raise OnnxproofError(f"{path} lasts over {_MOST_SECONDS} seconds. Give a part of it.")
        intake.reserve(path, 4 * frames * form.channels)
        values = _values(file.read(frames * form.channels * form.width), form)
    if not (np.abs(values) <= _LOUDEST).all():
        raise OnnxproofError(f"{path} holds values that are NaN, or far outside -1 to 1. {_WAV_ADVICE}")
    wave = values.reshape(frames, form.channels).mean(axis=1).clip(-1, 1).astype(np.float32)
    return Audio(wave, form.rate)


def _seek_data(path: Path, file: BinaryIO) -> tuple[_WavFormat, int]:
    start = file.read(12)
    if start[:4] not in (b"RIFF", b"RF64") or start[8:] != b"WAVE":
        raise OnnxproofError(f"{path} is not a WAV file, despite its name. {_WAV_ADVICE}")
    form = None
    for _ in range(_MOST_CHUNKS):
        if len(head := file.read(8)) < 8:
            break
        kind, size = struct.unpack("<4sI", head)
        if kind == b"data" and form:
            return form, size
        end = file.tell() + size + size % 2
        if kind == b"fmt ":
            form = _wav_format(path, file.read(min(size, 26)).ljust(26, b"\0"))
        file.seek(end)
    raise OnnxproofError(f"{path} is cut short or damaged: no audio follows its header. Copy it again.")


def _wav_format(path: Path, chunk: bytes) -> _WavFormat:
    code, channels, rate, frame_bytes, bits, inner_code = struct.unpack("<HHI4xHH8xH", chunk)
    code = inner_code if code == _EXTENSIBLE else code
    if code not in _WIDTHS:
        raise OnnxproofError(f"{path} is compressed (WAV format {code}), not PCM or floating point. {_WAV_ADVICE}")
    if not channels or frame_bytes % channels or frame_bytes // channels not in _WIDTHS[code] or rate not in _RATES:
        raise OnnxproofError(f"{path} declares {channels} channels of {bits} bits at {rate} Hz. {_WAV_ADVICE}")
    return _WavFormat(code, channels, rate, frame_bytes // channels)


def _values(data: bytes, form: _WavFormat) -> Array:
    if form.code == _FLOAT:
        return np.frombuffer(data, f"<f{form.width}")
    digits = np.frombuffer(data, np.uint8).reshape(-1, form.width)
    # As the high bytes of 32-bit integers, all widths share one scale. Only 8-bit audio is unsigned.
    widened = np.zeros((len(digits), 4), np.uint8)
    widened[:, 4 - form.width :] = digits ^ 0x80 if form.width == 1 else digits
    return np.asarray(widened.view("<i4").astype(np.float32) / 2**31)
