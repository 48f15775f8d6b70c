"""Counts a run's operations, from which the work of every other case is estimated."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

_WORK_PER_MODULE_CALL = 2e6  # Python's overhead, in the operations that would take as long
_WORK_PER_WEIGHT_READ = 16  # even a single token must fetch every weight from memory


@contextmanager
def counted_work(root: torch.nn.Module) -> Iterator[Counter[str]]:
    """Operations by module name, for the modules that multiply by a weight."""
    work: Counter[str] = Counter()
    with ExitStack() as stack:
        for name, module in root.named_modules():
            weight = getattr(module, "weight", None)
            if isinstance(weight, torch.Tensor) and weight.ndim > 1 and not isinstance(module, torch.nn.Embedding):
                stack.enter_context(module.register_forward_hook(partial(_count, work, name, weight.shape)))
        yield work


def _count(work: Counter[str], name: str, weight: torch.Size, module: object, inputs: object, output: object) -> None:
    if isinstance(output, torch.Tensor) and output.ndim > 1:
        channels = output.shape[-1] if len(weight) == 2 else output.shape[1]
        work[name] += 2 * output.numel() * weight.numel() // max(channels, 1)


def call_work(root: torch.nn.Module) -> float:
    weights = sum(parameter.numel() for parameter in root.parameters())
    return _WORK_PER_MODULE_CALL * sum(1 for _ in root.modules()) + _WORK_PER_WEIGHT_READ * weights
