"""A pipeline's text encoders, and the two halves of its variational autoencoder."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxproof.core.case import Arrays
from onnxproof.core.samples import RawBatch
from onnxproof.core.signature import Axis, Input, Vocabulary
from onnxproof.sources.diffusion.network import LATENT_REACH, NetworkOriginal, Setting
from onnxproof.sources.hf.interface import text_axis
from onnxproof.sources.pytorch.original import Tensors

_OUTPUTS = {
    "CLIPTextModel": ("last_hidden_state", "pooler_output"),
    "CLIPTextModelWithProjection": ("text_embeds", "last_hidden_state"),
    "T5EncoderModel": ("last_hidden_state",),
}
_USUAL_LENGTH = 16
_IMAGE_STRIDE = 3  # the work grows with the area, and a smaller image is as real


class TextEncoderOriginal(NetworkOriginal):
    """A text encoder, called as pipelines call it: without an attention mask."""

    def __init__(self, model: Any, setting: Setting, tokenizer: Any) -> None:
        super().__init__(model, setting)
        self._tokenizer = tokenizer

    def forward(self, inputs: Tensors) -> Tensors:
        network = self.setting.network
        result = self.model(**inputs, output_hidden_states=network.gives_hidden_states, return_dict=True)
        layers = result.hidden_states if network.gives_hidden_states else ()
        outputs = {name: result[name] for name in _OUTPUTS[network.class_name]}
        return outputs | {f"hidden_states.{index}": state for index, state in enumerate(layers)}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        length = text_axis(self.model, self.model.config, _USUAL_LENGTH)
        native = self.setting.prompt_length if length.maximum else self.setting.t5_length
        tokens = Input("input_ids", "int64", "tokens", ("batch_size", "sequence_length"), vocabulary=self._vocabulary())
        return [tokens], self.setting.batch() | {"sequence_length": replace(length, native=length.nearest(native))}

    def _vocabulary(self) -> Vocabulary:
        size = self.model.config.vocab_size

        def ids(*roles: str) -> tuple[int, ...]:
            found = (getattr(self._tokenizer or self.model.config, f"{role}_token_id", None) for role in roles)
            return tuple(each for each in found if isinstance(each, int) and 0 <= each < size)

        return Vocabulary(size, (*ids("pad"), 0)[0], ids("bos"), ids("eos"), ids("pad", "bos", "eos"))

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        """Padded to the full length, since CLIP pools at the first end token and not at the last position."""
        if self._tokenizer is None or not batch.texts or batch.text_pairs:
            return None
        length = self.describe().signature.native_sizes["sequence_length"]
        padding = {"padding": "max_length", "max_length": length, "truncation": True}
        return {"input_ids": self._tokenizer(list(batch.texts), return_tensors="np", **padding)["input_ids"]}


class _Half(NetworkOriginal):
    def __init__(self, model: Any, setting: Setting) -> None:
        super().__init__(model, setting)
        # Both save memory by looping over sizes, which a graph cannot follow.
        model.use_tiling = model.use_slicing = False


class VaeEncoderOriginal(_Half):
    def forward(self, inputs: Tensors) -> Tensors:
        """The mean and log-variance. Drawing from them is left to the client, so that the graph is repeatable."""
        return {"latent_parameters": self.model.encode(inputs["sample"]).latent_dist.parameters}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        scale = self.setting.latent_scale
        shape = ("batch_size", self.model.config.in_channels, "sample_height", "sample_width")
        sides = self.setting.sides("sample_", Axis("side", 4 * scale, minimum=scale, multiple=scale), 6 * scale, 1)
        return [Input("sample", "float32", "pixels", shape, -1, 1)], self.setting.batch() | sides

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        if not batch.images or self.model.config.in_channels != 3:
            return None
        images = np.stack(batch.images)[:, ::_IMAGE_STRIDE, ::_IMAGE_STRIDE]
        return {"sample": (images.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)}


class VaeDecoderOriginal(_Half):
    def forward(self, inputs: Tensors) -> Tensors:
        return {"sample": self.model.decode(inputs["latent_sample"], return_dict=False)[0]}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        config, setting = self.model.config, self.setting
        shape = ("batch_size", config.latent_channels, "latent_height", "latent_width")
        reach = LATENT_REACH / config.scaling_factor  # the pipeline divides by it before decoding
        sides = setting.sides("latent_", Axis("side", 5), 7, setting.latent_scale)
        return [Input("latent_sample", "float32", "values", shape, -reach, reach)], setting.batch() | sides
