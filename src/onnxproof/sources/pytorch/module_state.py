"""A module's weights and attributes: copying them, restoring them, and finding which weights matter."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.sources.pytorch.private_api import tables_of

ModuleType = TypeVar("ModuleType", bound=torch.nn.Module)
_MOST_GROUPS_TRIED_APART = 8


def private_copy(module: ModuleType) -> ModuleType:
    """A copy that can be set to eval mode, traced and cut without the caller noticing.

    It is in float32 on the CPU. Weights that are so already are shared, not copied.
    """
    replacements: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            raise OnnxproofError(f"The weight {name} is on the meta device. Load the whole model, or give its folder.")
        replacements[id(parameter)] = torch.nn.Parameter(_float32(parameter), requires_grad=False)
    for buffer in module.buffers():
        replacements[id(buffer)] = _float32(buffer).clone()
    for child in module.modules():
        for value in vars(child).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses these
                replacements[id(value)] = _float32(value)
    try:
        return copy.deepcopy(module, replacements).eval()
    except Exception as error:
        raise OnnxproofError(
            f"{type(module).__name__} cannot be copied ({first_line(error)}). Save it, and give its folder."
        ) from error


def _float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


@contextmanager
def restored_afterwards(root: torch.nn.Module) -> Iterator[None]:
    """Put back every module's public attributes, buffers and children.

    Some modules remember earlier calls, as dynamic rotary scaling does, and no case may depend on another.
    """
    saved = [(module, dict(vars(module)), [*map(dict, tables_of(module))]) for module in root.modules()]
    try:
        yield
    finally:
        for module, attributes, contents in saved:
            current = vars(module)
            # Private attributes are left: they hold such things as the note that hooks were installed.
            for name in [name for name in current if name not in attributes and not name.startswith("_")]:
                del current[name]
            current.update({name: value for name, value in attributes.items() if not name.startswith("_")})
            for table, content in zip(tables_of(module), contents, strict=True):
                table.clear()
                table.update(content)


def needed_weights(
    root: torch.nn.Module, missing: Collection[str], run: Callable[[], Mapping[str, torch.Tensor]]
) -> list[str]:
    """The `missing` weights that reach an output, which shows when making them NaN changes it."""
    state = root.state_dict()
    groups: dict[str, list[str]] = {}
    for name in sorted(missing):
        if name in state and state[name].is_floating_point():
            groups.setdefault(name.rpartition(".")[0], []).append(name)
    if not groups:
        return []
    trials = list(groups.values())
    if len(trials) > _MOST_GROUPS_TRIED_APART:
        trials = [[name for group in trials for name in group]]
    saved = {name: state[name].clone() for group in trials for name in group}
    try:
        for name in saved:  # weights that were never initialised may hold anything, NaN included
            state[name].nan_to_num_(0, 0, 0).clamp_(-1, 1)
        before = run()
        return [name for group in trials if _changes([state[name] for name in group], run, before) for name in group]
    finally:
        for name, tensor in saved.items():
            state[name].copy_(tensor)


def _changes(
    weights: list[torch.Tensor], run: Callable[[], Mapping[str, torch.Tensor]], before: Mapping[str, torch.Tensor]
) -> bool:
    kept = [weight.clone() for weight in weights]
    try:
        for weight in weights:
            weight.fill_(torch.nan)
        after = run()
        return not all(torch.allclose(after[name], value, rtol=1e-3, atol=1e-3) for name, value in before.items())
    except (RuntimeError, ValueError, IndexError):
        return True
    finally:
        for weight, value in zip(weights, kept, strict=True):
            weight.copy_(value)
