"""The short-time Fourier transform, its inverse, its windows, and the order of frequencies."""

from collections.abc import Callable, Sequence
from functools import partial
from math import pi
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnxproof.exporters.torch.substitutes.indexing import roll


def window(shape: Callable[..., Any], window_length: int, periodic: bool = True, **options: Any) -> Any:
    """As a constant, from NumPy's function for its `shape`. ONNX's Hamming window has other coefficients."""
    if not isinstance(window_length, int) or window_length < 2 or options.keys() & {"alpha", "beta"}:
        return NotImplemented
    return torch.tensor(shape(window_length + periodic)[:window_length].tolist(), dtype=options.get("dtype"))


def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Any:
    return window(partial(np.kaiser, beta=beta), window_length, periodic, **options)


def shift(way: int, input: Tensor, dim: int | Sequence[int] | None = None) -> Any:
    """`fftshift`, or its inverse if `way` is -1."""
    axes = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return roll(input, [way * (input.shape[axis] // 2) for axis in axes], axes)


def stft(input: Tensor, n_fft: int, *arguments: Any, **options: Any) -> Any:
    """The first and the middle frequency of a real signal are real. Rounding noise there would flip their phase."""
    if arguments or not options.get("return_complex") or input.is_complex():
        return NotImplemented
    spectrum = torch.stft(input, n_fft, **options)
    are_real = torch.arange(spectrum.shape[-2])[:, None] * 2 % n_fft == 0
    return torch.complex(spectrum.real, spectrum.imag.masked_fill(are_real, 0))


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """One transposed convolution transforms each frame, weighs it by the window, and adds it to its neighbours."""
    if return_complex:
        return NotImplemented
    hop, bins = hop_length or n_fft // 4, n_fft // 2 + 1
    spectrum = (input if input.ndim == 3 else input[None])[:, :bins]
    parts = torch.cat([spectrum.real, spectrum.imag], dim=1)
    window = parts.new_ones(win_length or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    window = functional.pad(window, (spare // 2, spare - spare // 2))
    waves = _waves(n_fft).to(parts.dtype) * window * n_fft ** (-0.5 if normalized else -1)
    sound = functional.conv_transpose1d(parts, waves[:, None], stride=hop)[:, 0]
    overlap = functional.conv_transpose1d(torch.ones_like(parts[:1, :1]), window.square()[None, None], stride=hop)[:, 0]
    sound, margin = sound / overlap, n_fft // 2 if center else 0
    if length is None:
        length = sound.shape[1] - 2 * margin
    else:
        sound = functional.pad(sound, (0, length))
    sound = sound.index_select(1, torch.arange(length) + margin)
    return sound if input.ndim == 3 else sound[0]


def _waves(size: int) -> Tensor:
    """What each real and then each imaginary part adds to a frame. Most frequencies also stand for their mirror."""
    frequencies = torch.arange(size // 2 + 1)[:, None]
    angles = (frequencies * torch.arange(size) % size).float() * (2 * pi / size)
    has_mirror = (frequencies * 2 % size != 0).float()
    return torch.cat([angles.cos() * (1 + has_mirror), angles.sin() * (-2 * has_mirror)])
