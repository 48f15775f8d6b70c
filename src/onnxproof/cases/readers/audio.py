"""WAV files. The standard library's reader refuses floating-point ones, so the chunks are read here."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from onnxproof.cases.readers.intake import Intake, require_content
from onnxproof.core.case import Array
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.samples import Audio, AudioSample

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_WIDTHS = {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}
_RATES = range(1000, 768_001)
_MOST_SECONDS = 120
_MOST_CHUNKS = 100
_UNKNOWN_LENGTH = 0x7FFF0000  # programs that write to a pipe declare this much, or more
_LOUDEST = 16  # floats may overshoot 1 a little; far beyond, they are on another scale
_ADVICE = "Save it again as 16-bit PCM WAV."


@dataclass(frozen=True)
class _Format:
    code: int
    channels: int
    rate: int
    width: int  # bytes for one value


def read_audio(path: Path, name: str, intake: Intake) -> None:
    require_content(path)
    with path.open("rb") as file:
        form, declared = _seek_data(path, file)
        present = path.stat().st_size - file.tell()
        if present < declared < _UNKNOWN_LENGTH:
            raise OnnxproofError(f"{path} is cut short: {present} of {declared} bytes of audio. Copy it again.")
        frames = min(declared, present) // (form.channels * form.width)
        if not frames:
            raise OnnxproofError(f"{path} holds no audio. {_ADVICE}")
        if frames > _MOST_SECONDS * form.rate:
            raise OnnxproofError(f"{path} lasts over {_MOST_SECONDS} seconds. Give a part of it.")
        intake.reserve(path, 4 * frames * form.channels)
        values = _values(file.read(frames * form.channels * form.width), form)
    if not (np.abs(values) <= _LOUDEST).all():
        raise OnnxproofError(f"{path} holds values that are NaN, or far outside -1 to 1. {_ADVICE}")
    wave = values.reshape(frames, form.channels).mean(axis=1).clip(-1, 1).astype(np.float32)
    intake.add(path, AudioSample(name, Audio(wave, form.rate)))


def _seek_data(path: Path, file: BinaryIO) -> tuple[_Format, int]:
    start = file.read(12)
    if start[:4] not in (b"RIFF", b"RF64") or start[8:] != b"WAVE":
        raise OnnxproofError(f"{path} is not a WAV file, despite its name. {_ADVICE}")
    form = None
    for _ in range(_MOST_CHUNKS):
        if len(head := file.read(8)) < 8:
            break
        kind, size = struct.unpack("<4sI", head)
        if kind == b"data" and form:
            return form, size
        end = file.tell() + size + size % 2
        if kind == b"fmt ":
            form = _format(path, file.read(min(size, 26)).ljust(26, b"\0"))
        file.seek(end)
    raise OnnxproofError(f"{path} is cut short or damaged: no audio follows its header. Copy it again.")


def _format(path: Path, chunk: bytes) -> _Format:
    code, channels, rate, frame_bytes, bits, inner_code = struct.unpack("<HHI4xHH8xH", chunk)
    code = inner_code if code == _EXTENSIBLE else code
    if code not in _WIDTHS:
        raise OnnxproofError(f"{path} is compressed (WAV format {code}), not PCM or floating point. {_ADVICE}")
    if not channels or frame_bytes % channels or frame_bytes // channels not in _WIDTHS[code] or rate not in _RATES:
        raise OnnxproofError(f"{path} declares {channels} channels of {bits} bits at {rate} Hz. {_ADVICE}")
    return _Format(code, channels, rate, frame_bytes // channels)


def _values(data: bytes, form: _Format) -> Array:
    if form.code == _FLOAT:
        return np.frombuffer(data, f"<f{form.width}")
    digits = np.frombuffer(data, np.uint8).reshape(-1, form.width)
    # As the high bytes of 32-bit integers, all widths share one scale. Only 8-bit audio is unsigned.
    widened = np.zeros((len(digits), 4), np.uint8)
    widened[:, 4 - form.width :] = digits ^ 0x80 if form.width == 1 else digits
    return np.asarray(widened.view("<i4").astype(np.float32) / 2**31)
