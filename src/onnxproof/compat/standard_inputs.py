"""The usual inputs and outputs of each task: their names, their dynamic axes, and values for them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnxproof.compat.dummy_inputs import (
    DEFAULT_SHAPES,
    DummyInputGenerator,
    NormalizedConfig,
    first_setting,
    in_framework,
)
from onnxproof.core.case import Array
from onnxproof.core.errors import OnnxproofError

_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask")
_BESIDE_TOKENS = ("token_type_ids", "position_ids", "bbox")
_AUDIO_INPUTS = ("input_values", "input_features")
_BOX_EXTENT = 1000
Axes = dict[int, str]

_BY_POSITION = ("automatic-speech-recognition", "feature-extraction", "fill-mask", "question-answering")
_LATER_OUTPUT_AXES: dict[str, Axes] = {
    **{task: {1: "sequence_length"} for task in (*_BY_POSITION, "text-generation", "token-classification")},
    "depth-estimation": {1: "height", 2: "width"},
    "image-segmentation": {2: "height", 3: "width"},
    "multiple-choice": {1: "num_choices"},
    "object-detection": {1: "num_queries"},
    "semantic-segmentation": {1: "num_labels", 2: "height", 3: "width"},
    "text2text-generation": {1: "decoder_sequence_length"},
    "zero-shot-object-detection": {1: "num_queries"},
}
_TWO_TOWER_AXES = {
    "logits_per_image": ("image_batch_size", "text_batch_size"),
    "logits_per_text": ("text_batch_size", "image_batch_size"),
    "text_embeds": ("text_batch_size",),
    "image_embeds": ("image_batch_size",),
}


class StandardInputGenerator(DummyInputGenerator):
    """A size is the caller's, else the model config's, else the default. `names` are all the model's inputs."""

    SUPPORTED_INPUT_NAMES = (*_TOKENS, *_MASKS, *_BESIDE_TOKENS, "pixel_values", "pixel_mask", *_AUDIO_INPUTS)

    def __init__(self, task: str, config: NormalizedConfig, names: Collection[str], shapes: Mapping[str, int]) -> None:
        self._task, self._config, self._names, self._shapes = task, config, names, shapes

    def supports_input(self, input_name: str) -> bool:
        return input_name in self.SUPPORTED_INPUT_NAMES

    def generate(
        self, input_name: str, framework: str = "pt", int_dtype: str = "int64", float_dtype: str = "fp32"
    ) -> Any:
        if input_name == "pixel_values" or input_name in _AUDIO_INPUTS:
            shape = self._image_shape() if input_name == "pixel_values" else self._audio_shape(input_name)
            return self.random_float_tensor(shape, -1, 1, framework, float_dtype)
        return in_framework(self._integers(input_name), framework, int_dtype)

    def _integers(self, name: str) -> Array:
        if name == "pixel_mask":
            rows, _, height, width = self._image_shape()
            return np.ones((rows, height, width))
        if name == "attention_mask" and "input_values" in self._names:
            return np.asarray(self.random_mask_tensor(self._audio_shape("input_values")[:2], framework="np"))
        shape = self._text_shape()
        if name in _TOKENS:
            return self._tokens(name, shape)
        if name in _MASKS:
            return np.asarray(self.random_mask_tensor(shape, framework="np"))
        if name == "position_ids":
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if name == "bbox":
            extent = min(self._text_setting("max_2d_position_embeddings") or _BOX_EXTENT, _BOX_EXTENT)
            return np.sort(np.random.randint(extent, size=(*shape, 2, 2)), axis=-2).reshape(*shape, 4)
        return np.random.randint(self._text_setting("type_vocab_size") or 1, size=shape)

    def _tokens(self, name: str, shape: tuple[int, ...]) -> Array:
        """Each row ends in the end token, and has it nowhere else: some heads pool at it."""
        size = first_setting(self._config, "decoder.vocab_size") if name == "decoder_input_ids" else None
        size = size or self._text_setting("vocab_size")
        if size is None:
            raise OnnxproofError(
                f"{name} cannot be made without the model's vocab_size. Give the model's config to the constructor, "
                "or name the field in NORMALIZED_CONFIG_CLASS."
            )
        end = self._text_setting("eos_token_id")
        if not isinstance(end, int) or not 0 <= end < size or size == 1:
            return np.random.randint(size, size=shape)
        tokens: Array = (end + np.random.randint(1, size, size=shape)) % size
        if shape[-1] > 1:
            tokens[..., -1] = end
        return tokens

    def _text_shape(self) -> tuple[int, ...]:
        choices = (self._size("num_choices"),) if self._task == "multiple-choice" else ()
        usual, limit = DEFAULT_SHAPES["sequence_length"], self._text_setting("max_position_embeddings")
        length = limit if isinstance(limit, int) and 0 < limit < usual else usual
        return self._size("batch_size"), *choices, self._size("sequence_length", length)

    def _image_shape(self) -> tuple[int, int, int, int]:
        sides = first_setting(self._config, "image_size", part="vision_config")
        height, width = sides if isinstance(sides, list | tuple) else (sides, sides)
        channels = self._size("num_channels", first_setting(self._config, "num_channels", part="vision_config"))
        return self._size("batch_size"), channels, self._size("height", height), self._size("width", width)

    def _audio_shape(self, name: str) -> tuple[int, ...]:
        rows, bins = self._size("batch_size"), first_setting(self._config, "num_mel_bins")
        if name == "input_values" and bins is None:
            return rows, self._size("audio_sequence_length")
        if name == "input_values":  # the spectrogram transformer takes its features under the waveform's name
            frames = first_setting(self._config, "max_length")
            return rows, self._size("nb_max_frames", frames), self._size("feature_size", bins)
        positions = first_setting(self._config, "max_source_positions")
        return rows, self._size("feature_size", bins), self._size("nb_max_frames", positions and 2 * positions)

    def _size(self, name: str, in_config: int | None = None) -> int:
        return self._shapes.get(name) or in_config or DEFAULT_SHAPES[name]

    def _text_setting(self, name: str) -> Any:
        return first_setting(self._config, name, part="text_config")


def output_axes(task: str, name: str) -> Axes:
    if name in _TWO_TOWER_AXES:
        return _axes(*_TWO_TOWER_AXES[name])
    return {0: "batch_size", **_LATER_OUTPUT_AXES.get(task, {})}


def usual_inputs(task: str, config: NormalizedConfig) -> dict[str, Axes]:
    """A task's inputs with their axes. The model's config tells whether they are audio, images or text."""
    if task.startswith("zero-shot"):
        text = {name: _axes("text_batch_size", "sequence_length") for name in ("input_ids", "attention_mask")}
        return text | _images("image_batch_size")
    inputs = _main_inputs(task, config)
    # A detector is an encoder-decoder too, but its decoder takes no tokens.
    decodes_tokens = first_setting(config, "is_encoder_decoder") and "pixel_values" not in inputs
    if task == "text-generation":
        inputs["position_ids"] = _axes("batch_size", "sequence_length")
    elif decodes_tokens or task in ("text2text-generation", "image-to-text"):
        inputs["decoder_input_ids"] = _axes("batch_size", "decoder_sequence_length")
    return inputs


def _main_inputs(task: str, config: NormalizedConfig) -> dict[str, Axes]:
    if first_setting(config, "num_mel_bins"):
        name = "input_features" if first_setting(config, "max_source_positions") else "input_values"
        return {name: _axes("batch_size")}
    if task in ("audio-classification", "automatic-speech-recognition") or first_setting(config, "conv_dim"):
        return {"input_values": _axes("batch_size", "sequence_length")}
    sees = task.startswith(("image", "depth", "object", "semantic"))
    if sees or (first_setting(config, "num_channels") and not first_setting(config, "vocab_size")):
        return _images("batch_size")
    segments = (first_setting(config, "type_vocab_size") or 0) > 1 and task != "text-generation"
    choices = ("num_choices",) if task == "multiple-choice" else ()
    names = ("input_ids", "attention_mask", *(("token_type_ids",) if segments else ()))
    return {name: _axes("batch_size", *choices, "sequence_length") for name in names}


def _images(batch: str) -> dict[str, Axes]:
    return {"pixel_values": {0: batch, 2: "height", 3: "width"}}


def _axes(*names: str) -> Axes:
    return dict(enumerate(names))
