"""Correct exports by the exporters that run in this environment. Each writes a model into a folder."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import onnxproof

from . import models
from .copies import move_weights_out, optimise
from .witness import Witness, inputs_for, run_original

# With padding, since a tracer drops a mask that hides nothing.
_TRACED = Witness(padding="right")


def by_onnxproof(name: str, folder: Path) -> None:
    onnxproof.export(models.load(name), folder, verify=False)


def by_torchscript(name: str, folder: Path) -> None:
    module, inputs, outputs = _for_tracing(name)
    axes = {port: _dynamic_axes(name, port) for port in inputs}
    names = {"input_names": list(inputs), "output_names": outputs}
    folder.mkdir()
    torch.onnx.export(module, tuple(inputs.values()), folder / "model.onnx", dynamo=False, dynamic_axes=axes, **names)


def by_dynamo(name: str, folder: Path) -> None:
    module, inputs, outputs = _for_tracing(name)
    axes = (tuple(_dynamic_axes(name, port) for port in inputs),)
    names = {"input_names": list(inputs), "output_names": outputs}
    folder.mkdir()
    arguments = tuple(inputs.values())
    torch.onnx.export(module, arguments, folder / "model.onnx", dynamic_shapes=axes, verbose=False, **names)


def by_transformers(name: str, folder: Path) -> None:
    from transformers.exporters import OnnxConfig, OnnxExporter  # slow to import, and absent from early releases

    module, inputs, _ = _for_tracing(name)
    OnnxExporter().export(module.model, inputs, config=OnnxConfig(dynamic=True)).save_pretrained(folder)


EXPORTERS: dict[str, Callable[[str, Path], None]] = {
    "onnxproof": by_onnxproof,
    "torchscript": by_torchscript,
    "dynamo": by_dynamo,
    "transformers": by_transformers,
}
# Applied to the graph file in a copy of onnxproof's export.
REWRITERS: dict[str, Callable[[Path], object]] = {"ort_optimiser": optimise, "external_data": move_weights_out}


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(results[name] for name in self.outputs)


def _for_tracing(name: str) -> tuple[_Positional, dict[str, torch.Tensor], list[str]]:
    model = copy.deepcopy(models.load(name))  # so that no exporter can alter the reference
    model.config.use_cache = False
    inputs = {port: torch.from_numpy(value) for port, value in inputs_for(model, _TRACED).items()}
    outputs = list(run_original(model, _TRACED))
    return _Positional(model, list(inputs), outputs).eval(), inputs, outputs


def _dynamic_axes(name: str, port: str) -> dict[int, str]:
    if port != "pixel_values":
        return {0: "batch_size", 1: "sequence_length"}
    has_one_size = hasattr(models.load(name).config, "image_size")
    return {0: "batch_size"} if has_one_size else {0: "batch_size", 2: "height", 3: "width"}
