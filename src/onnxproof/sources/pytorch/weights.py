"""A module's weights: as they are stored, as parametrisations compute them, and with batch norms folded in."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxproof.core.case import Array
from onnxproof.sources.weights import BatchNorm, Weight


def weights_of(root: torch.nn.Module) -> list[Weight]:
    """Buffers that are not saved, such as rotary frequencies, are no part of a checkpoint."""
    tensors = {key: each for key, each in root.state_dict(keep_vars=True).items() if isinstance(each, torch.Tensor)}
    with torch.no_grad():
        for name, module in root.named_modules():
            if isinstance(weight := getattr(module, "weight", None), torch.Tensor):
                tensors.setdefault(f"{name}.weight".lstrip("."), weight)
        usable = {
            key: each for key, each in tensors.items() if each.dtype == torch.float32 and each.layout == torch.strided
        }
        return [*(Weight(key, each.detach().numpy()) for key, each in usable.items()), *_folded(root)]


def _folded(root: torch.nn.Module) -> Iterator[Weight]:
    """Each norm with the layers that may precede it. Modules are declared in pairs, or all layers first."""
    unpaired: list[tuple[str, Any]] = []
    for name, module in root.named_modules():
        if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d | torch.nn.Linear):
            unpaired.append((name, module))
        elif isinstance(variance := getattr(module, "running_var", None), torch.Tensor):
            fitting = [each for each in unpaired if each[1].weight.shape[:1] == variance.shape]
            gain, shift = _or(getattr(module, "weight", None), 1), _or(getattr(module, "bias", None), 0)
            statistics = np.asarray(module.running_mean), variance.numpy()
            norm = BatchNorm(name, gain, shift, *statistics, getattr(module, "eps", 1e-5))
            for path, layer in fitting[-2:]:
                yield from norm.folded_into(
                    f"{path}.weight", layer.weight.detach().numpy(), f"{path}.bias", _or(layer.bias, 0)
                )
            if len(fitting) == 1:
                unpaired.remove(fitting[0])


def _or(tensor: torch.Tensor | None, neutral: int) -> Array | int:
    return neutral if tensor is None else tensor.detach().numpy()
