"""What a client does between the graphs of a multimodal model. A runtime's process imports this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxproof.core import graph_names as names
from onnxproof.core.case import Array
from onnxproof.core.signature import Media
from onnxproof.graphs.program import CaseInput, Moment, Stage

FEATURE_ROWS = "rows of all features"  # the encoder's result, as [tokens, channels]


@dataclass(frozen=True)
class Features:
    """The encoder's rows for the new tokens. Without an image, or without `media`, there are none.

    They get the `declared` shape, which is [rows, width] or [images, rows, width].
    """

    media: Media | None
    declared: tuple[int | str | None, ...] = ()

    def value(self, moment: Moment) -> Array:
        rows = self._rows(moment)
        if len(self.declared) != 3:
            return rows
        per_image = self.declared[1]
        return rows.reshape(-1, per_image, rows.shape[1]) if isinstance(per_image, int) and per_image else rows[None]

    def _rows(self, moment: Moment) -> Array:
        if self.media is None or (rows := moment.results.get(FEATURE_ROWS)) is None:
            width = self.declared[-1] if self.declared else None
            return np.zeros((0, width if isinstance(width, int) else 0), np.float32)
        is_placeholder = moment.inputs["input_ids"] == self.media.placeholder
        if len(rows) != is_placeholder.sum():
            raise ValueError(f"the encoder gives {len(rows)} rows of features for {is_placeholder.sum()} tokens")
        numbers = is_placeholder.cumsum().reshape(is_placeholder.shape) - 1
        return np.asarray(rows[numbers[:, moment.tokens][is_placeholder[:, moment.tokens]]])


@dataclass(frozen=True)
class MergedEmbeddings:
    """The new tokens' embeddings, with the features copied over the placeholders in the order of the rows."""

    media: Media

    def value(self, moment: Moment) -> Array:
        embeddings = moment.results[names.EMBEDDINGS].copy()
        if FEATURE_ROWS in moment.results:
            is_placeholder = moment.inputs["input_ids"][:, moment.tokens] == self.media.placeholder
            embeddings[is_placeholder] = Features(self.media).value(moment)
        return embeddings


@dataclass(frozen=True)
class TokenTypes:
    """As processors give them: 1 for an image's tokens or, where the whole prompt is two-way, for those after it."""

    media: Media

    def value(self, moment: Moment) -> Array:
        tokens = moment.inputs["input_ids"][:, moment.tokens]
        if self.media.two_way == "prompt":
            return np.full_like(tokens, moment.tokens.start > 0)
        return np.asarray(tokens == self.media.placeholder)


@dataclass(frozen=True)
class GridPositions(CaseInput):
    """Positions of several `parts`. Without an image, all parts are the same."""

    parts: int = 3

    def value(self, moment: Moment) -> Array:
        if names.GRID_POSITIONS in moment.inputs:
            return moment.inputs[names.GRID_POSITIONS][..., moment.tokens]
        return np.array([super().value(moment)] * self.parts)


def takes_one_item(encoder: Stage) -> bool:
    """Whether an encoder declares that it takes one image, clip or row in a call."""
    return any(port.shape and port.shape[0] == 1 for port in encoder.graph.inputs.values())


def encoder_calls(encoder: Stage, media: Media, inputs: Mapping[str, Array]) -> Iterator[Mapping[str, Array]]:
    """The inputs of each call. An encoder that is told no sizes gets unequal images singly, without their padding."""
    if not media.is_in(inputs):
        return
    name, sizes = media.inputs[0].name, inputs.get(media.cropped_by or "")
    if sizes is not None and media.cropped_by not in encoder.graph.inputs and (sizes != inputs[name].shape[-2:]).any():
        yield from ({name: x[None, :, :height, :width]} for x, (height, width) in zip(inputs[name], sizes, strict=True))
    elif takes_one_item(encoder):
        pieces = {spec.name: list(inputs[spec.name][:, None]) for spec in media.inputs}
        if (grids := inputs.get("image_grid_thw")) is not None:
            pieces[name] = np.split(inputs[name], grids.prod(1).cumsum()[:-1])
        items = (dict(zip(pieces, arrays, strict=False)) for arrays in zip(*pieces.values(), strict=False))
        yield from (item for item in items if item[name].any())  # a row without an image is all zeros
    else:
        yield inputs
