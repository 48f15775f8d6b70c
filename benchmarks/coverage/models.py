"""A small random model for an entry of the catalogue."""

from typing import Any

import torch

from benchmarks.coverage.catalogue import Entry
from benchmarks.coverage.overrides import OVERRIDES
from benchmarks.coverage.shrink import small_config
from onnxproof.sources.hf.loading import class_for_task

_MOST_WEIGHTS = 20_000_000


def small_model(entry: Entry) -> Any:
    config = small_config(entry.model_type, OVERRIDES.get(entry.model_type, {}))
    kind = class_for_task(config, entry.task, trust_remote_code=False)
    build = getattr(kind, "from_config", kind)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in build(config).parameters())
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"{weights:,} weights are left after shrinking")
    torch.manual_seed(0)
    return _with_true_statistics(_randomised(build(config).float().eval()))


def _randomised(model: Any) -> Any:
    """Default weights are so small, or so often zero, that a wrong layer would hardly show in the output."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and weight.numel() and not name.endswith("original0"):
                is_stack_of_experts = weight.ndim == 3 and "experts" in name
                weight.normal_(0, (weight.shape[-1] if is_stack_of_experts else weight[0].numel()) ** -0.5)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.add_(0.2 * torch.rand_like(buffer))
    return model.requires_grad_(False)


def _with_true_statistics(model: Any) -> Any:
    """Else an image fades through the batch norms, until all places score alike and ties decide a detector's picks."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    if norms and model.main_input_name == "pixel_values":
        for norm in norms:
            norm.train().momentum = 1.0
        side = getattr(model.config, "image_size", 64)
        model(torch.randn(8, 3, *(side if isinstance(side, list | tuple) else (side, side))))
    return model.eval()
