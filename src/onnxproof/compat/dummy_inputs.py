"""Dummy inputs: the base class of users' generators, the config that they read, and each task's usual inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self

import ml_dtypes
import numpy as np

from onnxproof.comparison.arrays import as_array
from onnxproof.core.case import Array
from onnxproof.core.errors import OnnxproofError

DEFAULT_SHAPES = {
    "batch_size": 2,
    "sequence_length": 16,
    "num_choices": 4,
    "width": 64,
    "height": 64,
    "num_channels": 3,
    "point_batch_size": 3,
    "nb_points_per_image": 2,
    "visual_seq_length": 16,
    "feature_size": 80,
    "nb_max_frames": 3000,
    "audio_sequence_length": 16000,
}
_FLOATS = {"fp64": np.float64, "fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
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


class NormalizedConfig:
    """Reads a model's config. An upper-case attribute names the field, or dotted path, behind its lower-case twin.

    Other names are read as they are. A field that is missing or None raises AttributeError.
    """

    VOCAB_SIZE = "vocab_size"
    HIDDEN_SIZE = "hidden_size"
    NUM_LAYERS = "num_hidden_layers"
    NUM_ATTENTION_HEADS = "num_attention_heads"
    EOS_TOKEN_ID = "eos_token_id"
    IMAGE_SIZE = "image_size"
    NUM_CHANNELS = "num_channels"

    def __init__(self, config: Any, allow_new: bool = False, **fields: str) -> None:
        self.config = config
        for name, path in fields.items():
            if not allow_new and not hasattr(type(self), name.upper()):
                raise AttributeError(f"{type(self).__name__} has no attribute {name}. Give allow_new=True to add it.")
            setattr(self, name.upper(), path)

    @classmethod
    def with_args(cls, allow_new: bool = False, **fields: str) -> Callable[[Any], Self]:
        """This class with some fields renamed, for use as `NORMALIZED_CONFIG_CLASS`."""
        return partial(cls, allow_new=allow_new, **fields)

    def has_attribute(self, name: str) -> bool:
        return hasattr(self, name)

    def __getattr__(self, name: str) -> Any:
        # copy and pickle ask for special names before `config` exists.
        if name.startswith("__") or name == "config":
            raise AttributeError(name)
        path = vars(self).get(name.upper()) or getattr(type(self), name.upper(), None) or name
        value = self.config
        for field in path.split("."):
            value = value.get(field) if isinstance(value, Mapping) else getattr(value, field, None)
        if value is None:
            raise AttributeError(f"The model's config has no {path}.")
        return value


def first_setting(config: NormalizedConfig, *names: str, part: str = "encoder") -> Any:
    """The first of these fields that the config has, itself or in the sub-config `part`. None if it has none."""
    paths = (path for name in names for path in (name, f"{part}.{name}", f"encoder.{name}"))
    return next((getattr(config, path) for path in paths if hasattr(config, path)), None)


class DummyInputGenerator(ABC):
    """Makes the inputs whose names start with one of `SUPPORTED_INPUT_NAMES`.

    A config builds each generator as `Generator(task, normalized_config, **shapes)`. `framework` is "pt" or "np".
    """

    SUPPORTED_INPUT_NAMES: Sequence[str] = ()

    def __init__(self, task: str | None = None, normalized_config: Any = None, **shapes: Any) -> None:
        """Keeps its arguments, and each shape, as attributes."""
        given = {"task": task, "normalized_config": normalized_config, **shapes}
        vars(self).update({name: value for name, value in given.items() if value is not None})

    def supports_input(self, input_name: str) -> bool:
        names = self.SUPPORTED_INPUT_NAMES
        return input_name.startswith(names if isinstance(names, str) else tuple(names))

    @abstractmethod
    def generate(
        self, input_name: str, framework: str = "pt", int_dtype: str = "int64", float_dtype: str = "fp32"
    ) -> Any:
        """One tensor or array for this input."""

    @staticmethod
    def random_int_tensor(
        shape: Sequence[int], max_value: int, min_value: int = 0, framework: str = "pt", dtype: str = "int64"
    ) -> Any:
        """Uniform from `min_value` up to, but without, `max_value`."""
        return in_framework(np.random.randint(min_value, max_value, tuple(shape)), framework, dtype)

    @staticmethod
    def random_mask_tensor(
        shape: Sequence[int], padding_side: str = "right", framework: str = "pt", dtype: str = "int64"
    ) -> Any:
        """Every row keeps at least one position. Of several rows, the first has no padding and the others have some."""
        length = shape[-1]
        kept = np.random.randint(1, max(length, 2), (*shape[:-1], 1))
        if kept.size > 1:
            kept.flat[0] = length
        mask = np.arange(length) < kept
        return in_framework(mask[..., ::-1] if padding_side == "left" else mask, framework, dtype)

    @staticmethod
    def random_float_tensor(
        shape: Sequence[int], min_value: float = 0, max_value: float = 1, framework: str = "pt", dtype: str = "fp32"
    ) -> Any:
        return in_framework(np.random.uniform(min_value, max_value, tuple(shape)), framework, dtype)

    @staticmethod
    def constant_tensor(shape: Sequence[int], value: float = 1, dtype: Any = None, framework: str = "pt") -> Any:
        usual = "fp32" if isinstance(value, float) else np.result_type(value)
        return in_framework(np.full(tuple(shape), value), framework, usual if dtype is None else dtype)

    @staticmethod
    def concat_inputs(inputs: Sequence[Any], dim: int) -> Any:
        joined = np.concatenate([as_array(each) for each in inputs], axis=dim)
        return in_framework(joined, "np" if isinstance(inputs[0], np.ndarray) else "pt", joined.dtype)

    @classmethod
    def pad_input_on_dim(
        cls,
        input_: Any,
        dim: int,
        desired_length: int | None = None,
        padding_length: int | None = None,
        value: float = 1,
        dtype: Any = None,
    ) -> Any:
        """Append `value` along `dim`: `padding_length` times, or until the axis has `desired_length`."""
        if (desired_length is None) == (padding_length is None):
            raise OnnxproofError("Give either desired_length or padding_length.")
        array = as_array(input_)
        shape = list(array.shape)
        shape[dim] = max((padding_length or 0) if desired_length is None else desired_length - shape[dim], 0)
        padding = cls.constant_tensor(shape, value, array.dtype if dtype is None else dtype, framework="np")
        return cls.concat_inputs([input_, padding], dim)


def in_framework(array: Array, framework: str, dtype: Any) -> Any:
    """`dtype` is a name such as "fp32" or "int64", or a NumPy or PyTorch type."""
    if framework not in ("pt", "np"):
        raise OnnxproofError(f"Cannot make inputs for the framework '{framework}'. Choose pt or np.")
    name = str(dtype).removeprefix("torch.")
    converted = np.array(array, _FLOATS.get(name) or (name if str(dtype).startswith("torch.") else dtype), order="C")
    if framework == "np":
        return converted
    import torch

    if converted.dtype == ml_dtypes.bfloat16:  # PyTorch does not take it from NumPy
        return torch.from_numpy(converted.astype(np.float32)).bfloat16()
    return torch.from_numpy(converted)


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
        return text | {"pixel_values": {0: "image_batch_size", 2: "height", 3: "width"}}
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
        return {"pixel_values": {0: "batch_size", 2: "height", 3: "width"}}
    segments = (first_setting(config, "type_vocab_size") or 0) > 1 and task != "text-generation"
    choices = ("num_choices",) if task == "multiple-choice" else ()
    names = ("input_ids", "attention_mask", *(("token_type_ids",) if segments else ()))
    return {name: _axes("batch_size", *choices, "sequence_length") for name in names}


def _axes(*names: str) -> Axes:
    return dict(enumerate(names))
