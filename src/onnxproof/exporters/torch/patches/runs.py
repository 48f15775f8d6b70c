"""Index arithmetic on a sequence that is made of runs, such as the patches of each image."""

from typing import Any

import torch
from torch import Tensor

from onnxproof.sources.pytorch import private_api


def total_of(lengths: Tensor) -> Any:
    total: Any = lengths.sum().item()
    private_api.assume(total >= 1)
    return total


def owners(lengths: Tensor, total: Any) -> tuple[Tensor, Tensor]:
    """For each of `total` places, which of the runs of those `lengths` it is in, and how far."""
    places, ends = torch.arange(total), lengths.long().cumsum(0)
    owner = (places[:, None] >= ends).long().sum(1)
    return owner, places - (ends - lengths)[owner]


def same_run_bias(lengths: Tensor, total: Any) -> Tensor:
    owner, _ = owners(lengths, total)
    return torch.where(owner[:, None] == owner, 0.0, torch.finfo(torch.float32).min)[None, None]
