"""Modules made of one function."""

import torch

ROWS = {"x": {0: "batch_size"}}
ROWS_AND_LENGTH = {"x": {0: "batch_size", 1: "length"}}


def module_of(forward, **parts):
    """Tensors among the parts become buffers."""
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if type(part) is torch.Tensor:
            module.register_buffer(name, part)
        else:
            setattr(module, name, part)
    return module
