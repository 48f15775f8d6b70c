"""A module's weights: as they are stored, as parametrisations compute them, and with batch norms folded in."""

from collections.abc import Iterator
from typing import Any

import torch

from onnxproof.sources.weights import Weight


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
            for layer_name, layer in dict(fitting[-2:]).items():
                weight, bias = _fold(layer, module)
                yield Weight(f"{layer_name}.weight", weight.float().numpy(), name)
                yield Weight(f"{layer_name}.bias", bias.float().numpy(), name)
            if len(fitting) == 1:
                unpaired.remove(fitting[0])


def _fold(layer: Any, norm: Any) -> tuple[torch.Tensor, torch.Tensor]:
    gain = (norm.running_var.double() + getattr(norm, "eps", 1e-5)).rsqrt() * _or(norm.weight, 1)
    bias = (_or(layer.bias, 0) - norm.running_mean) * gain + _or(norm.bias, 0)
    return layer.weight * gain.float().reshape(-1, *[1] * (layer.weight.ndim - 1)), bias


def _or(tensor: torch.Tensor | None, neutral: int) -> torch.Tensor | int:
    return neutral if tensor is None else tensor
