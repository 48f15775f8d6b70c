"""Rotary embeddings whose frequencies depend on the largest position, with that choice made in the graph."""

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
