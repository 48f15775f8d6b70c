"""Finds the original's weights by the names that the loaded model gives them, and writes them one at a time.

It does without `onnx`, whose import takes longer than writing a base-size model.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.graph_names import JOINED, as_part
from onnxproof.exporters.recipe import Gap, Piece


def find_weight(root: torch.nn.Module, name: str) -> torch.Tensor | None:
    """A parameter, a buffer or a plain tensor attribute."""
    found: Any = root
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, torch.Tensor) and not found.is_complex() else None


def bound_weight(root: torch.nn.Module, name: str, transposed: bool, shape: tuple[int, ...]) -> torch.Tensor:
    weight = find_weight(root, name)
    if weight is None and JOINED in name:
        parts = [find_weight(root, part) for part in name.split(JOINED)]
        weight = torch.cat([part for part in parts if part is not None])
    elif weight is None and (place := as_part(name)) and (whole := find_weight(root, place[0])) is not None:
        rows = shape[transposed]
        weight = whole[place[1]] if whole.ndim == 3 else whole[place[1] * rows : (place[1] + 1) * rows]
    if weight is None or (weight.shape[::-1] if transposed else weight.shape) != shape:
        raise LookupError(f"the graph wants a weight {name} of the shape {list(shape)}, which the model lacks")
    return weight.detach().t() if transposed else weight.detach()


def write_with_weights(root: torch.nn.Module, files: Mapping[str, Sequence[Piece]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, pieces in files.items():
        # One buffer for all, since fresh pages cost more than the copy.
        buffer = torch.empty(max(map(len, pieces), default=0), dtype=torch.uint8)
        with (folder / name).open("wb") as file:
            for piece in pieces:
                file.write(_content(root, piece, buffer) if isinstance(piece, Gap) else piece)


def _content(root: torch.nn.Module, gap: Gap, buffer: torch.Tensor) -> memoryview:
    weight = bound_weight(root, gap.weight, gap.transposed, gap.shape)
    if weight.nbytes != len(gap):
        raise LookupError(f"the graph wants the weight {gap.weight} in another type than {weight.dtype}")
    if not weight.is_contiguous():
        weight = buffer[: len(gap)].view(weight.dtype).view(weight.shape).copy_(weight)
    return weight.reshape(-1).view(torch.uint8).numpy().data
