"""A multimodal language model as an original. It is always called whole, with the images in its first call."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from onnxproof.cases.media_probes import USUAL, MediaProbe, Size, text_around
from onnxproof.cases.samples import landscape
from onnxproof.core import graph_names as names
from onnxproof.core.case import Arrays, Case, EncoderMemo, RawBatch
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.report import Untested
from onnxproof.core.signature import Media, Output, Signature
from onnxproof.core.tasks import LANGUAGE_MODEL_ALONE, TASKS, MediaKind
from onnxproof.sources.hf.inputs import forward_parameters
from onnxproof.sources.hf.multimodal.layouts import Layout, layouts
from onnxproof.sources.hf.multimodal.seams import features_of, joint_of, taken_by, token_types_name
from onnxproof.sources.hf.original import DecoderOriginal
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.arithmetic import counted_work
from onnxproof.sources.pytorch.original import Tensors, as_tensors

_TEXT = ("input_ids", "attention_mask", "position_ids")
_OTHER_MEDIA = {"pixel_values": "images", "pixel_values_videos": "video", "input_features": "audio"}
_LABELS = "labels"  # which some processors give, for training
_ROUNDING = 1e-5


class MultimodalOriginal(DecoderOriginal):
    _media: Media | None = None  # until it has been worked out
    _layout: Layout

    @property
    def kind(self) -> MediaKind:
        return TASKS[self._task].media or "image"

    def possible_layouts(self) -> Iterator[Layout]:
        images = self._processors.images if self.kind == "image" else None
        sample = self._processors.encode_images((landscape(),)) if images else {}
        return layouts(self.kind, self.model.config, forward_parameters(self.model), sample)

    def inspect(self) -> Description:
        placeholder = self._placeholder()
        _ = self._processors.combined  # so that the notes say if it cannot be loaded
        description = super().inspect()
        signature = _reserving(description.signature, self._special_ids("image", "audio", "video"))
        self._counts: dict[tuple[Size, int], int] = {}
        self._text_signature = signature
        self._media = media = self._first_accepted_media(placeholder)
        outputs = (*signature.outputs, Output(media.features, optional=True))
        others = (_OTHER_MEDIA[name] for name in _OTHER_MEDIA.keys() & forward_parameters(self.model))
        why = f"the task {self._task} has no graph for that"
        untested = (Untested(what=each, why=why) for each in sorted(others) if each != media.noun)
        signature = replace(signature, outputs=outputs, media=media)
        return replace(description, signature=signature, untested=(*description.untested, *untested))

    def _special_ids(self, *words: str) -> list[int]:
        found = (getattr(self.model.config, f"{word}_token_{end}", None) for word in words for end in ("id", "index"))
        return list(dict.fromkeys(each for each in found if isinstance(each, int)))

    def _placeholder(self) -> int:
        if not (found := self._special_ids(self.kind)):
            raise self._refusal(f"has no {self.kind}_token_id, whose places its features would take")
        return found[0]

    def _refusal(self, cause: str) -> OnnxproofError:
        model_type = self.model.config.model_type
        return OnnxproofError(f"{self._source} ({model_type}) {cause.rstrip('.')}. {LANGUAGE_MODEL_ALONE}")

    def _first_accepted_media(self, placeholder: int) -> Media:
        cause, refusal = "in a way that onnxproof does not know", None
        two_way = self._two_way()
        with suppress(AttributeError):  # the config lacks a part or a setting that its layout has
            for layout in self.possible_layouts():
                self._layout = layout
                try:
                    return self._tried(Media(self.kind, self._layout.inputs, placeholder, 0, two_way=two_way))
                except MemoryError:
                    raise
                except Exception as error:
                    given = ", ".join(spec.name for spec in self._layout.inputs)
                    cause, refusal = (cause, refusal) if refusal else (f"not as {given}: {first_line(error)}", error)
        raise self._refusal(f"takes its {self.kind} input {cause}") from refusal

    def _tried(self, media: Media) -> Media:
        """The media with all that one run shows. Raises unless the features are just what replaces the tokens."""
        arrays = self._layout.arrays([[USUAL]], seed=0)
        with torch.no_grad(), counted_work(self.module) as work:
            features = features_of(self.model, media.kind, media.placeholder, as_tensors(arrays))[0]
        self._counts[USUAL, 1], values = len(features), arrays[media.inputs[0].name].size
        self._media = replace(media, width=features.shape[1], work=sum(work.values()) / values)
        inputs = self._with_text(arrays, MediaProbe("trial", [[USUAL]]), seed=0)
        with self._noting_features(as_tensors(inputs)["input_ids"]) as merged:
            self.try_inputs(inputs)
        if not (merged and torch.allclose(merged[0], features, 1e-3, 1e-4 * float(features.abs().max()), True)):
            raise ValueError("its language model gets more than the features in the place of their tokens")
        rows = len(inputs.get(names.GRID_POSITIONS, ()))
        return replace(self._media, position_rows=rows, cropped_by=self._layout.cropped_by)

    def _two_way(self) -> Literal["media", "prompt"] | None:
        """Which tokens may attend to later ones, as types of 0 and of 1 show on a text."""
        if not (name := token_types_name(self.model)):
            return None
        tokens, positions = torch.tensor([[5, 6, 7], [5, 8, 9]]), torch.arange(3).expand(2, -1)

        def looks_ahead(kind: int) -> bool:
            types = {name: torch.full_like(tokens, kind), "attention_mask": torch.ones_like(tokens)}
            with torch.no_grad():
                first, second = self.model(input_ids=tokens, position_ids=positions, **types).logits[:, 0]
            return bool((first - second).abs().max() > _ROUNDING * first.abs().max())

        return "prompt" if looks_ahead(0) else "media" if looks_ahead(1) else None

    def media_inputs(self, probe: MediaProbe, seed: int, most_work: float) -> Arrays | None:
        media = self.describe().signature.media
        assert media
        arrays = self._layout.arrays(probe.rows, seed)
        return self._with_text(arrays, probe, seed) if media.work_of(arrays) <= most_work else None

    def _with_text(self, arrays: Arrays, probe: MediaProbe, seed: int) -> Arrays:
        runs = [[self._run_of(size, len(row)) for size in row] for row in probe.rows]
        return self._with_grid_positions(text_around(self._text_signature, probe.name, runs, seed) | arrays)

    def _run_of(self, size: Size, in_row: int) -> list[int]:
        """The tokens of one image, of so many in its row. Some clients find an image by the token that opens it."""
        assert self._media
        copies = min(in_row, 2) if self._layout.counts_rows else 1
        if (size, copies) not in self._counts:
            inputs = as_tensors(self._layout.arrays([[size] * copies], seed=0))
            with torch.no_grad():
                features = features_of(self.model, self.kind, self._media.placeholder, inputs)[0]
            self._counts[size, copies] = len(features) // copies
        opening: Any = getattr(self.model.config, "vision_start_token_id", None)
        is_token = isinstance(opening, int) and 0 <= opening < self.model.get_input_embeddings().num_embeddings
        return [opening] * is_token + [self._media.placeholder] * self._counts[size, copies]

    def _with_grid_positions(self, arrays: Arrays) -> Arrays:
        """With the positions that `generate` would work out, if they follow the images' grids."""
        assert self._media
        if not (index := getattr(joint_of(self.model), "get_rope_index", None)) or not self._media.is_in(arrays):
            return arrays
        given = as_tensors(arrays)
        given.setdefault("mm_token_type_ids", (given["input_ids"] == self._media.placeholder).long())
        return arrays | {names.GRID_POSITIONS: index(**taken_by(index, given))[0].numpy().astype(np.int64)}

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        batch = replace(batch, texts=tuple(map(self._processors.as_message, batch.texts)))
        if not ((arrays := super().preprocess(batch)) and batch.chat):
            return arrays
        taken = forward_parameters(self.model)
        return self._with_grid_positions({name: array for name, array in arrays.items() if name in taken})

    def forward(self, inputs: Tensors) -> Tensors:
        whole = slice(0, inputs["input_ids"].shape[1])
        return super().forward(self._arguments(inputs, whole, None))

    def _arguments(self, inputs: Tensors, span: slice, cache: Any) -> Tensors:
        step = super()._arguments({name: inputs[name] for name in _TEXT if name in inputs}, span, cache)
        if names.GRID_POSITIONS in inputs:
            step["position_ids"] = inputs[names.GRID_POSITIONS][..., span]
        if span.start or not (media := self._media):
            return step
        for name in inputs.keys() - {*_TEXT, names.GRID_POSITIONS, _LABELS}:
            is_by_token = name.endswith("token_type_ids")
            step[name] = inputs[name][:, span] if is_by_token else inputs[name]
        if self._types_name and (media.is_in(inputs) or media.two_way == "prompt"):
            is_media = (step["input_ids"] == media.placeholder) & (media.two_way != "prompt")
            step.setdefault(self._types_name, is_media.long())
        return step

    @cached_property
    def _types_name(self) -> str | None:
        return token_types_name(self.model)

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        assert self._media
        steps = super().forward_steps(case, inputs, memo)
        if self._media.is_in(inputs):
            with self._noting_features(inputs["input_ids"]) as merged:
                first = next(steps)
            yield first | {self._media.features: merged[0]}
        yield from steps

    @contextmanager
    def _noting_features(self, tokens: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """What the language model gets at the placeholders, in each call."""
        assert self._media
        is_placeholder, found = tokens == self._media.placeholder, []

        def note(module: object, arguments: object, keywords: dict[str, Any]) -> None:
            if (embeddings := keywords.get(names.EMBEDDINGS)) is not None:
                found.append(embeddings[is_placeholder[:, : embeddings.shape[1]]])

        with self.model.get_decoder().register_forward_pre_hook(note, with_kwargs=True):
            yield found


def _reserving(signature: Signature, ids: list[int]) -> Signature:
    tokens, *others = signature.inputs
    assert tokens.vocabulary
    reserved = tuple(each for each in ids if 0 <= each < tokens.vocabulary.size)
    pad = next(each for each in (tokens.vocabulary.pad, *range(len(reserved) + 1)) if each not in reserved)
    prefix = tuple(each for each in tokens.vocabulary.prefix if each not in reserved)
    vocabulary = replace(tokens.vocabulary, pad=pad, prefix=prefix, reserved=reserved)
    return replace(signature, inputs=(replace(tokens, vocabulary=vocabulary), *others))
