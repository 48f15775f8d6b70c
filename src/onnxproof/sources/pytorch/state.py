"""Some modules remember earlier calls, as dynamic rotary scaling does. No case may depend on another."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def restored_afterwards(root: torch.nn.Module) -> Iterator[None]:
    """Put back every module's public attributes, buffers and children."""
    saved = [(module, dict(vars(module)), dict(module._buffers), dict(module._modules)) for module in root.modules()]
    try:
        yield
    finally:
        for module, attributes, buffers, children in saved:
            current = vars(module)
            # Private attributes are left: they hold such things as the note that hooks were installed.
            for name in [name for name in current if name not in attributes and not name.startswith("_")]:
                del current[name]
            current.update({name: value for name, value in attributes.items() if not name.startswith("_")})
            module._buffers.clear()
            module._buffers.update(buffers)
            module._modules.clear()
            module._modules.update(children)
