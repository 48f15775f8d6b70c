"""OpenMP's thread pool does not survive a fork, so a process that will be forked must not start it."""

import torch

_held_back: list[int] = []


def stay_forkable() -> None:
    _held_back.append(torch.get_num_threads())
    torch.set_num_threads(1)


def use_all_threads() -> None:
    """Undo `stay_forkable`, if it was called."""
    if _held_back:
        torch.set_num_threads(_held_back.pop())
