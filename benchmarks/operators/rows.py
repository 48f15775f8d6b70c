"""What a row of the sweep is: a layer or function, and the tensors that it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

Sizes = Mapping[str, int]
TRACED_SIZES: Sizes = {"batch": 3, "length": 20, "other": 14, "depth": 6, "height": 12, "width": 16}


@dataclass(frozen=True)
class Given:
    """A random tensor, whose named axes are free. `steps` are whole numbers, which brings zeros and ties."""

    shape: tuple[int | str, ...]
    values: Literal["normal", "unit", "steps", "indices", "lengths", "padding"] = "normal"

    def draw(self, sizes: Sizes) -> torch.Tensor:
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in self.shape]
        match self.values:
            case "normal":
                return torch.randn(shape)
            case "unit":
                return torch.rand(shape) * 0.9 + 0.05
            case "steps":
                return torch.randint(-2, 3, shape).float()
            case "indices":
                return torch.randint(0, 4, shape)
            case "lengths":
                return torch.randint(1, sizes["length"] + 1, shape)
            case "padding":
                return torch.arange(shape[1]) >= torch.randint(1, shape[1], (shape[0], 1))


class _Applied(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], layers: tuple[torch.nn.Module, ...]) -> None:
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*self.layers, *tensors)


class Row:
    """`function` is a layer, or is called with the layers and then the tensors among `operands`."""

    def __init__(self, function: Callable[..., Any], *operands: Given | torch.nn.Module) -> None:
        self.module = _Applied(function, tuple(each for each in operands if isinstance(each, torch.nn.Module))).eval()
        given = [each for each in operands if isinstance(each, Given)]
        self.inputs = {f"input_{index}": each for index, each in enumerate(given)}

    def draw(self, sizes: Sizes) -> tuple[torch.Tensor, ...]:
        return tuple(each.draw(sizes) for each in self.inputs.values())

    @property
    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        return {
            name: {index: axis for index, axis in enumerate(each.shape) if isinstance(axis, str)}
            for name, each in self.inputs.items()
        }


def each_of(*functions: Callable[..., Any]) -> Callable[..., Any]:
    """Close relatives in one row."""
    return lambda *tensors: [function(*tensors) for function in functions]


TOKENS, MEMORY = Given(("batch", "length", 8)), Given(("batch", "other", 8))
SIGNAL, IMAGE = Given(("batch", 4, "length")), Given(("batch", 4, "height", "width"))
VOLUME = Given(("batch", 2, "depth", "height", "width"))
MATRIX, UNIT, STEPS = (Given(("batch", "length"), values) for values in ("normal", "unit", "steps"))
INDICES, PADDING = Given(("batch", "length"), "indices"), Given(("batch", "length"), "padding")
LENGTHS, CLASSES, VECTORS = Given(("batch",), "lengths"), Given(("batch",), "indices"), Given(("batch", 8))
