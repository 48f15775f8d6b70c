"""The base class of users' input generators, and one set of names for the sizes that they read from any config."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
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
