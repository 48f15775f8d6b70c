"""What a run costs: counting its operations, and using the cache and the cores of the processor well."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

_WORK_PER_MODULE_CALL = 2e6  # Python's overhead, in the operations that would take as long
_WORK_PER_WEIGHT_READ = 16  # even a single token must fetch every weight from memory
_LARGE_WEIGHT = 1 << 22
_BLOCK = 64
_ROWS_THAT_GAIN = range(2, 384)
_held_back: list[int] = []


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
    """What a call costs whatever its input, in operations."""
    weights = sum(parameter.numel() for parameter in root.parameters())
    return _WORK_PER_MODULE_CALL * sum(1 for _ in root.modules()) + _WORK_PER_WEIGHT_READ * weights


@contextmanager
def in_blocks(root: torch.nn.Module) -> Iterator[None]:
    """Multiply by large matrices in blocks that fit the processor's cache.

    PyTorch's own product first copies the whole matrix, which on a few rows takes as long as the arithmetic. Each
    result is the same sum, by the same float32 kernel.
    """
    layers = [module for module in root.modules() if _is_large_and_plain(module)]
    for layer in layers:
        layer.forward = partial(_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_large_and_plain(module: torch.nn.Module) -> bool:
    if type(module) is not torch.nn.Linear or "forward" in vars(module):
        return False
    weight = module.weight
    return type(weight) is torch.nn.Parameter and weight.numel() >= _LARGE_WEIGHT and weight.is_contiguous()


def _linear(layer: torch.nn.Module, input: torch.Tensor) -> torch.Tensor:
    assert isinstance(layer, torch.nn.Linear)
    weight = layer.weight
    plain = not input.is_nested and not torch.is_autocast_enabled("cpu")
    fits = plain and input.shape[-1:] == weight.shape[1:] and len(weight) >= _BLOCK
    if not fits or input.numel() // weight.shape[1] not in _ROWS_THAT_GAIN:
        return torch.nn.Linear.forward(layer, input)
    rows = input.reshape(-1, weight.shape[1]).contiguous()
    whole = len(weight) - len(weight) % _BLOCK
    blocks = weight[:whole].unflatten(0, (-1, _BLOCK))
    product = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).flatten(1)
    if whole < len(weight):
        product = torch.cat([product, rows @ weight[whole:].T], dim=1)
    product = product if layer.bias is None else product + layer.bias
    return product.reshape(*input.shape[:-1], len(weight))


def stay_forkable() -> None:
    """Use one thread for now, since OpenMP's thread pool does not survive a fork."""
    _held_back.append(torch.get_num_threads())
    torch.set_num_threads(1)


def use_all_threads() -> None:
    """Undo `stay_forkable`, if it was called."""
    if _held_back:
        torch.set_num_threads(_held_back.pop())
