"""Tells which of the weights that a checkpoint lacks would reach an output."""

from collections.abc import Callable, Collection, Mapping

import torch

_MOST_GROUPS_TRIED_APART = 8


def needed_weights(
    root: torch.nn.Module, missing: Collection[str], run: Callable[[], Mapping[str, torch.Tensor]]
) -> list[str]:
    """A weight is needed if making it NaN changes an output."""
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
