"""Changes that let a model be traced. They last for the trace only, and the reference never sees them."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from onnxproof.sources.pytorch.state import restored_afterwards


@contextmanager
def traceable(root: torch.nn.Module) -> Iterator[None]:
    with restored_afterwards(root), ExitStack() as stack:
        for module in root.modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
                module.forward = partial(_stateless_rotary, module)
        _batch_experts(root, stack)
        yield


def _batch_experts(root: Any, stack: ExitStack) -> None:
    """The default loops over the experts that were chosen, which depends on the data."""
    current = getattr(getattr(root, "config", None), "_experts_implementation", None)
    if current and any(hasattr(module, "num_experts") and hasattr(module, "down_proj") for module in root.modules()):
        root.set_experts_implementation("batched_mm")
        stack.callback(root.set_experts_implementation, current)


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
