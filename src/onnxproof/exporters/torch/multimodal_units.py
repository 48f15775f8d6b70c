"""The three units of a multimodal model: its encoder, its embedding table, and a decoder that takes their rows.

Clients only copy the encoder's rows over the table's. So whatever else the decoder must know of an image's tokens
travels in further channels of both: the features that the first layers add, and a 1 that marks those tokens.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import transformers

from onnxproof.cases.media_probes import TALL, USUAL, WIDE
from onnxproof.core import graph_names as names
from onnxproof.exporters.recipe import Recipe, TracedPart
from onnxproof.exporters.torch.capture import Unit, example_inputs, input_axes
from onnxproof.exporters.torch.generation_units import decoder_with_cache
from onnxproof.exporters.torch.patches.packed_images import in_one_piece
from onnxproof.sources.hf.multimodal.original import MultimodalOriginal
from onnxproof.sources.hf.multimodal.seams import features_of, language_inputs, token_types_name
from onnxproof.sources.hf.quirks import quirk_of
from onnxproof.sources.pytorch.original import Tensors, as_tensors
from onnxproof.sources.pytorch.private_api import replaced

_EXAMPLE_ROWS = [[USUAL, WIDE], [TALL], [USUAL]]
_ADDS_FEATURES = "_deepstack_process"


class MultimodalUnits:
    def __init__(self, original: MultimodalOriginal, recipe: Recipe) -> None:
        assert recipe.signature.media
        self._original, self._model, self._signature = original, original.model, recipe.signature
        self._media, self._language_model = recipe.signature.media, original.model.get_decoder()
        self._marks = int(self._media.two_way == "media" and not recipe.target.feeds_token_types)
        self._target, self._feature_axes = recipe.target, (f"num_{self._media.features}", None)
        adds = hasattr(self._language_model, _ADDS_FEATURES) and self._media.kind == "image"
        self._depth = len(self._model.config.vision_config.deepstack_visual_indexes) if adds else 0

    def unit(self, part: TracedPart) -> Unit:
        return {"language_model": self._decoder, "embedding": self._embedding}.get(part, self._encoder)()

    def _encoder(self) -> Unit:
        media = self._media
        renamed = quirk_of(self._model.config.model_type).client_names if self._target.renames_media else ()
        layout = next(each for each in self._original.possible_layouts() if each.inputs == media.inputs)
        arrays = as_tensors(layout.arrays(_EXAMPLE_ROWS, seed=0))
        taken = (spec for spec in media.inputs if spec.name != media.cropped_by)
        specs = {names.CLIENT_NAMES[spec.name] if spec.name in renamed else spec.name: spec for spec in taken}

        def forward(inputs: Tensors) -> Tensors:
            given = {spec.name: inputs[name] for name, spec in specs.items()}
            values = given[media.inputs[0].name]
            if media.cropped_by:  # clients give no sizes, so the images of one call have the same
                sides = [torch.full((values.shape[0],), side) for side in values.shape[2:]]
                given[media.cropped_by] = torch.stack(sides, 1)
            with in_one_piece(self._model, values.shape[0]):
                rows = features_of(self._model, media.kind, media.placeholder, given)
            rows += [torch.ones_like(rows[0][:, :1])] * self._marks
            return {media.features: torch.cat(rows, 1)}

        axes = {name: tuple(x if isinstance(x, str) else None for x in spec.shape) for name, spec in specs.items()}
        examples = {name: arrays[spec.name] for name, spec in specs.items()}
        return Unit(forward, examples, axes, {media.features: self._feature_axes})

    def _embedded(self, inputs: Tensors) -> Tensors:
        given = language_inputs(self._model, inputs["input_ids"])
        results = {
            name: given[name] for name in (names.EMBEDDINGS, names.LAYER_EMBEDDINGS) if given.get(name) is not None
        }
        if further := self._depth * self._media.width + self._marks:
            results[names.EMBEDDINGS] = torch.nn.functional.pad(results[names.EMBEDDINGS], (0, further))
        return results

    def _embedding(self) -> Unit:
        tokens = {"input_ids": example_inputs(self._signature)["input_ids"]}
        axes, name = input_axes(self._signature), self._media.features
        if not self._target.merges_features:
            return Unit(self._embedded, tokens, axes)
        features = torch.ones(5, (1 + self._depth) * self._media.width + self._marks)
        return Unit(self._merged, tokens | {name: features}, axes | {name: self._feature_axes})

    def _merged(self, inputs: Tensors) -> Tensors:
        """A placeholder beyond the features, as in a reply, keeps its own embedding. There may be no features."""
        results, features = self._embedded(inputs), inputs[self._media.features]
        is_placeholder = inputs["input_ids"] == self._media.placeholder
        rows = torch.cat([torch.zeros(1, features.shape[1]), features])
        numbers = is_placeholder.long().flatten().cumsum(0).view_as(is_placeholder)
        has_row = is_placeholder & (numbers < rows.shape[0])
        merged = torch.where(has_row[..., None], rows[numbers * has_row], results[names.EMBEDDINGS])
        return results | {names.EMBEDDINGS: merged}

    def _decoder(self) -> Unit:
        text, media = decoder_with_cache(self._original, self._signature), self._media
        examples, axes = dict(text.examples), dict(text.axes)
        tokens, by_token = examples.pop("input_ids"), axes.pop("input_ids")
        embedded = self._embedded({"input_ids": tokens})
        axes |= {name: (*by_token, *[None] * (each.ndim - 2)) for name, each in embedded.items()}
        marks = (
            (torch.arange(tokens.shape[1]) < 2).long().expand_as(tokens).contiguous()
        )  # so that fusing sees their effect
        if self._marks:
            embedded[names.EMBEDDINGS][..., -1] = marks
        elif media.two_way == "media":
            embedded[names.TOKEN_TYPES], axes[names.TOKEN_TYPES] = marks, by_token
        if media.position_rows:
            examples["position_ids"] = examples["position_ids"].repeat(media.position_rows, 1, 1)
            axes["position_ids"] = (None, *by_token)

        def forward(inputs: Tensors) -> Tensors:
            with ExitStack() as stack:
                self._put_in_place(inputs, stack)
                unread = torch.zeros(inputs[names.EMBEDDINGS].shape[:2], dtype=torch.long)
                return text.forward(inputs | {"input_ids": unread})

        return replace(text, forward=forward, examples=embedded | examples, axes=axes)

    def _put_in_place(self, inputs: Tensors, stack: ExitStack) -> None:
        """Have the model, which is called as on a text, use the graph's inputs."""
        media, whole = self._media, inputs[names.EMBEDDINGS]
        width = media.width
        parts = [whole[..., index * width : (index + 1) * width] for index in range(self._depth + 1)]
        given: dict[str, Any] = {names.EMBEDDINGS: parts[0] if self._depth or self._marks else whole}
        given |= {name: inputs[name] for name in [names.LAYER_EMBEDDINGS] if name in inputs}
        if self._depth:  # at a text's tokens they are zeros
            given["deepstack_visual_embeds"] = parts[1:]
            stack.enter_context(replaced(self._language_model, _ADDS_FEATURES, lambda rows, _, added: rows + added))
        stack.enter_context(_with_keywords(self._language_model, given))
        if not media.two_way:
            return
        mask = inputs["attention_mask"]
        columns = torch.arange(mask.shape[1]) - (mask.shape[1] - whole.shape[1])  # the cache's are below 0
        if media.two_way == "prompt":
            types = torch.zeros_like(mask) + (columns[:1] < 0)
            # The model heeds the types only on a fresh cache, and the graph's has tensors from the start.
            stack.enter_context(replaced(transformers.Cache, "is_initialized", False))
        else:
            new = (whole[..., -1] > 0.5).long() if self._marks else inputs[names.TOKEN_TYPES]
            types = new.index_select(1, columns.clamp(min=0)) * (columns >= 0)
        stack.enter_context(_with_keywords(self._model, {str(token_types_name(self._model)): types}))


def _with_keywords(module: torch.nn.Module, given: dict[str, Any]) -> Any:
    return module.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | given), with_kwargs=True)
