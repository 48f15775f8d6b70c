"""Turns what users hold, PyTorch tensors included, into NumPy arrays without copying."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


def as_array(value: Any) -> NDArray[Any]:
    """`value` as an array of the same dtype. Subclasses such as masked arrays stay what they are."""
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it already
    if torch is not None:
        if isinstance(value, torch.Tensor):
            return _from_tensor(value, torch)
        if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            return np.asanyarray([as_array(item) for item in value])
    array: NDArray[Any] = np.asanyarray(value)
    return array


def arithmetic_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` itself, or for bfloat16 and its kin a NumPy type that holds all their values."""
    if dtype.type.__module__ != ml_dtypes.__name__:
        return dtype
    return np.dtype(np.complex64 if "complex" in dtype.name else np.float32)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return arithmetic_dtype(dtype).kind in "biufc"


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def _from_tensor(tensor: Any, torch: Any) -> NDArray[Any]:
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    foreign_type = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if foreign_type is None:
        return np.asarray(tensor.numpy())
    # PyTorch will not hand bfloat16 or float8 to NumPy, so the bits travel as integers.
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return np.asarray(bits.numpy().view(foreign_type))
