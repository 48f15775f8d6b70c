"""What gets traced: a function of flat, named tensors, with example inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from onnxproof.cases.build import build_case
from onnxproof.cases.probes import Probe
from onnxproof.core.signature import Signature
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, as_tensors

# One entry per dimension: an axis name, a sum of names such as "a + b", or None where the size is fixed.
Axes = tuple[str | None, ...]


@dataclass(frozen=True)
class Unit:
    """A function to trace. Outputs in `output_axes` have prescribed axis names; others get theirs from the trace."""

    forward: Callable[[Tensors], Tensors]
    examples: Tensors
    axes: Mapping[str, Axes]
    output_axes: Mapping[str, Axes] = field(default_factory=dict)


def whole_model(original: TorchOriginal, signature: Signature) -> Unit:
    def forward(inputs: Tensors) -> Tensors:
        results = original.forward(inputs)
        return {output.name: results[output.name] for output in signature.outputs}

    return Unit(forward, example_inputs(signature), input_axes(signature))


def example_inputs(signature: Signature) -> Tensors:
    """Inputs to trace with: padded, so that masks matter, and with no dynamic size of 1, which would look fixed."""
    sizes = {name: axis.nearest(2) for name, axis in signature.dynamic_axes.items() if axis.size < 2}
    tensors: dict[str, torch.Tensor] = as_tensors(build_case(signature, Probe("trace", sizes, "right"), seed=0).inputs)
    return tensors


def input_axes(signature: Signature) -> dict[str, Axes]:
    dynamic = signature.dynamic_axes
    return {
        spec.name: tuple(str(axis) if axis in dynamic else None for axis in spec.shape) for spec in signature.inputs
    }
