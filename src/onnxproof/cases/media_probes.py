"""The probes of a multimodal model: which rows of a batch have which images or clips, and the text around them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxproof.cases.build import build_case
from onnxproof.cases.probes import DECODE_STEPS, Probe
from onnxproof.core.case import Arrays
from onnxproof.core.signature import Media, Signature

Size = tuple[int, int]  # an image's height and width, in the model's smallest blocks
Rows = Sequence[Sequence[Size]]
USUAL: Size = (3, 4)
WIDE: Size = (2, 7)
TALL: Size = (6, 3)
LARGE: Size = (13, 10)
_TEXT_BETWEEN, _TEXT_AFTER = 2, sum(DECODE_STEPS) + 2


@dataclass(frozen=True)
class MediaProbe:
    """`name` has a gap for the word `image` or `clip`."""

    name: str
    rows: Rows
    is_stepped: bool = True

    def name_for(self, media: Media) -> str:
        return self.name.format("image" if media.kind == "image" else "clip")


ESSENTIAL_MEDIA = (
    MediaProbe("one_{}", [[USUAL]]),
    MediaProbe("{}s_of_different_sizes", [[WIDE, TALL]], is_stepped=False),
    MediaProbe("padded_batch_with_{}s", [[USUAL, USUAL], [USUAL]]),
)
FURTHER_MEDIA = (
    MediaProbe("batch_with_a_row_without_{}", [[], [TALL]]),
    MediaProbe("large_{}", [[LARGE]]),
    MediaProbe("five_{}s", [[USUAL, WIDE, USUAL], [TALL, WIDE]], is_stepped=False),
)


def text_around(signature: Signature, name: str, runs: Sequence[Sequence[Sequence[int]]], seed: int) -> Arrays:
    """Random tokens, padded on the left, with each row's `runs` of placeholders among them."""
    tokens, rows = signature.inputs[0], []
    assert tokens.vocabulary
    for index, own in enumerate(runs):
        sizes = (1, (len(own) + 1) * _TEXT_BETWEEN + _TEXT_AFTER + index)
        probe = Probe(f"{name} {index}", dict(zip(map(str, tokens.shape), sizes, strict=True)))
        text = build_case(signature, probe, seed).inputs[tokens.name][0].tolist()
        for count, run in reversed(list(enumerate(own, 1))):
            text[count * _TEXT_BETWEEN : count * _TEXT_BETWEEN] = run
        rows.append(text)
    length = max(map(len, rows))
    return {
        tokens.name: np.array([[tokens.vocabulary.pad] * (length - len(row)) + row for row in rows]),
        "attention_mask": np.array([[0] * (length - len(row)) + [1] * len(row) for row in rows]),
    }
