"""An upsampler that can be traced for free sizes."""

from typing import Any

import torch


class _Upsampler(torch.nn.Module):
    """The library's own compares ratios of sizes, only to choose a memory layout, and the tracer cannot follow that."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.conv = original.conv

    def forward(self, states: torch.Tensor, output_size: tuple[int, ...] | None = None) -> Any:
        factor = 2.0 if output_size is None else None
        return self.conv(torch.nn.functional.interpolate(states, output_size, factor, mode="nearest"))


def replace_upsamplers(root: torch.nn.Module) -> None:
    """Weights keep their names."""
    for path, module in list(root.named_modules()):
        each: Any = module
        is_usual = type(each).__name__ == "Upsample2D" and each.interpolate and each.norm is None
        if is_usual and each.use_conv and not each.use_conv_transpose and each.name == "conv":
            root.set_submodule(path, _Upsampler(each))
