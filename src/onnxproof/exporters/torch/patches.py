"""Changes that let a model be traced. They last for the trace only, and the reference never sees them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from onnxproof.exporters.torch.experts import dense_forward
from onnxproof.exporters.torch.pooling import adaptive_average
from onnxproof.exporters.torch.recurrences import as_scans
from onnxproof.sources.pytorch.module_state import restored_afterwards

_POOLED_AXES: dict[type, int] = {torch.nn.AdaptiveAvgPool1d: 1, torch.nn.AdaptiveAvgPool2d: 2}


@contextmanager
def traceable(root: torch.nn.Module) -> Iterator[None]:
    with restored_afterwards(root), as_scans(root):
        for module in root.modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
                module.forward = partial(_stateless_rotary, module)
            elif forward := dense_forward(module):
                module.forward = partial(forward, module)
            elif axes := _POOLED_AXES.get(type(module)):
                module.forward = partial(adaptive_average, module, axes)
            elif getattr(module, "dtype", None) is torch.float32 and type(module).__name__.endswith("Router"):
                # It casts its layers on every call, to the type that they have. A traced weight cannot be swapped.
                for layer in module.children():
                    vars(layer)["to"] = partial(_unchanged, layer)
            elif type(module).__name__ == "ViltEmbeddings":
                module.visual_embed = partial(_patches_in_order, module)  # type: ignore[assignment]
        yield


def _unchanged(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    return module


def _patches_in_order(module: Any, pixel_values: torch.Tensor, pixel_mask: object, max_image_length: int) -> Any:
    """ViLT shuffles an image's patches, which no answer depends on. The graph takes no mask, so all are in use."""
    patches, side = module.patch_embeddings(pixel_values), module.config.image_size // module.config.patch_size
    table = module.position_embeddings[:, 1:].transpose(1, 2).reshape(1, -1, side, side)
    patches = patches + torch.nn.functional.interpolate(table, patches.shape[2:], mode="bilinear", align_corners=True)
    first = (module.cls_token + module.position_embeddings[:, :1]).expand(patches.shape[0], -1, -1)
    tokens = torch.cat([first, patches.flatten(2).transpose(1, 2)], dim=1)
    return tokens, torch.ones(tokens.shape[:2], dtype=torch.long), None


class _WithAttributes:
    """Stands in for a module, with some attributes replaced."""

    def __init__(self, module: torch.nn.Module, replaced: dict[str, torch.Tensor]) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _stateless_rotary(module: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
    """These rotary kinds branch on the largest position and store the outcome. Here the graph computes it."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    by_layer = {} if layer_type is None else {"layer_type": layer_type}
    kind = module.rope_type if layer_type is None else module.rope_type[layer_type]
    prefix = "" if layer_type is None else f"{layer_type}_"
    frequencies, length = getattr(module, f"{prefix}original_inv_freq"), position_ids.max() + 1
    if kind == "longrope":
        parameters = module.config.rope_parameters
        limit = (parameters if layer_type is None else parameters[layer_type])["original_max_position_embeddings"]
        beyond = ROPE_INIT_FUNCTIONS[kind](module.config, x.device, seq_len=limit + 1, **by_layer)[0]
        frequencies = torch.where(length > limit, beyond, frequencies)
    elif "dynamic" in kind:
        beyond = ROPE_INIT_FUNCTIONS[kind](module.config, x.device, seq_len=length, **by_layer)[0]
        frequencies = torch.where(length > module.original_max_seq_len, beyond, frequencies)
    stand_in = _WithAttributes(module, {f"{prefix}inv_freq": frequencies})
    return inspect.unwrap(type(module).forward)(stand_in, x, position_ids, **by_layer)
