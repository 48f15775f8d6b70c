"""A copy of a caller's model that can be set to eval mode, traced and cut without the caller noticing."""

import copy
from typing import Any, TypeVar

import torch

from onnxproof.core.errors import OnnxproofError, first_line

ModuleType = TypeVar("ModuleType", bound=torch.nn.Module)


def private_copy(module: ModuleType) -> ModuleType:
    """In float32 on the CPU. Weights that are so already are shared, not copied."""
    replacements: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            raise OnnxproofError(f"The weight {name} is on the meta device. Load the whole model, or give its folder.")
        replacements[id(parameter)] = torch.nn.Parameter(_float32(parameter), requires_grad=False)
    for buffer in module.buffers():
        replacements[id(buffer)] = _float32(buffer).clone()
    for child in module.modules():
        for value in vars(child).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses these
                replacements[id(value)] = _float32(value)
    try:
        return copy.deepcopy(module, replacements).eval()
    except Exception as error:
        raise OnnxproofError(
            f"{type(module).__name__} cannot be copied ({first_line(error)}). Save it, and give its folder."
        ) from error


def _float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
