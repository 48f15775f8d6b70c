"""Layers that a trace would fix for one size or one input, written for any."""

import inspect
from typing import Any

import torch


def depends_on_length(module: torch.nn.Module) -> bool:
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))


class _WithAttributes:
    """Stands in for a module, with some attributes replaced."""

    def __init__(self, module: torch.nn.Module, replaced: dict[str, torch.Tensor]) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def stateless_rotary(module: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
    """A rotary embedding whose frequencies depend on the largest position, with that choice made in the graph."""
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


def patches_in_order(module: Any, pixel_values: torch.Tensor, pixel_mask: object, max_image_length: int) -> Any:
    """ViLT's embedding of an image. The graph takes no pixel mask, so all patches are in use."""
    patches, side = module.patch_embeddings(pixel_values), module.config.image_size // module.config.patch_size
    table = module.position_embeddings[:, 1:].transpose(1, 2).reshape(1, -1, side, side)
    patches = patches + torch.nn.functional.interpolate(table, patches.shape[2:], mode="bilinear", align_corners=True)
    first = (module.cls_token + module.position_embeddings[:, :1]).expand(patches.shape[0], -1, -1)
    tokens = torch.cat([first, patches.flatten(2).transpose(1, 2)], dim=1)
    return tokens, torch.ones(tokens.shape[:2], dtype=torch.long), None
