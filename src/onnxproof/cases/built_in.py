"""Text, an image and audio with the structure that noise lacks. All were written or computed for this project."""

import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.samples import Audio, RawBatch

_RATE = 16_000


def built_in_batches() -> tuple[RawBatch, ...]:
    return (
        RawBatch(
            "real_sample",
            texts=(
                "The night train from Lisbon was two hours late, but the dining car made up for it.",
                "Terrible!",
                "Größe 42½ costs €19.99 in Zürich; 東京では売っていません。",
            ),
            images=(landscape(),),
            audio=(vowels(),),
        ),
        RawBatch(
            "real_text_pairs",
            texts=("Where does the river end?", "Is it raining?"),
            text_pairs=("The river rises in the hills and ends in a salt marsh by the sea.", "The streets are dry."),
        ),
    )


def landscape(height: int = 240, width: int = 272) -> Array:
    """A sky with a sun, a ridge, a striped field and a house: gradients, edges, texture and saturated patches."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    image = np.stack([0.3 + 0.5 * y, 0.5 + 0.4 * y, np.full_like(y, 0.95)], axis=-1)
    image[(x - 0.78) ** 2 + (y - 0.2) ** 2 < 0.008] = (1, 1, 0.85)
    image[y > 0.5 + 0.08 * np.sin(9 * x) + 0.03 * np.sin(31 * x)] = (0.3, 0.32, 0.38)
    field = y > 0.68
    image[field] = np.outer(0.7 + 0.3 * np.sin(40 * (x - 0.5) / (y + 0.01))[field], (0.35, 0.6, 0.15))
    image[(abs(x - 0.3) < 0.12) & (abs(y - 0.7) < 0.1)] = (1, 1, 1)
    image[(y < 0.6) & (y > 0.45 + abs(x - 0.3))] = (0.7, 0.1, 0.05)
    image[(abs(x - 0.3) < 0.025) & (abs(y - 0.75) < 0.05)] = 0
    grain = np.random.default_rng(0).normal(0, 0.01, image.shape)
    return np.asarray(np.clip(image + grain, 0, 1) * 255, np.uint8)


def vowels(seconds: float = 1.5) -> Audio:
    """A voice with falling pitch that glides through three vowels, with pauses between them."""
    time = np.arange(int(seconds * _RATE)) / _RATE
    pitch = 150 - 25 * time
    phase = 2 * np.pi * np.cumsum(pitch) / _RATE
    moments = (0, seconds / 2, seconds)
    formants = [np.interp(time, moments, track) for track in ((730, 270, 300), (1090, 2290, 870))]
    wave = np.zeros_like(time)
    for harmonic in range(1, 25):
        wave += np.sin(harmonic * phase) * sum(1 / (1 + ((harmonic * pitch - each) / 90) ** 2) for each in formants)
    wave *= np.sin(3 * np.pi * time / seconds) ** 2
    wave += np.random.default_rng(0).normal(0, 0.003, time.shape)
    return Audio((0.8 * wave / np.abs(wave).max()).astype(np.float32), _RATE)
