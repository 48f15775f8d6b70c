"""The base class of users' input generators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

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
        return in_framework(joined, _framework_of(inputs[0]), joined.dtype)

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


def _framework_of(value: object) -> str:
    return "np" if isinstance(value, np.ndarray) else "pt"
