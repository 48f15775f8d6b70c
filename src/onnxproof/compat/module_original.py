"""Any PyTorch module as an original, with the inputs and output names that a config gives."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch

from onnxproof.core.case import Arrays
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.signature import Input, Output, Signature
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal
from onnxproof.sources.pytorch.private_copy import private_copy


class ModuleOriginal(TorchOriginal):
    """Its signature has the sizes of `sample`, and every tensor that the module gives.

    A result without names gets `output_names`, in order. `named_result` says which kind the last one was.
    """

    def __init__(
        self,
        module: object,
        sample: Arrays,
        output_names: Sequence[str],
        overrides: Mapping[str, Any],
        keywords: Mapping[str, Any],
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise OnnxproofError(
                f"reference_model is a {type(module).__name__}. Give a loaded PyTorch module, "
                "or use onnxproof.verify for a folder or a Hub name."
            )
        super().__init__(private_copy(module))
        self._sample, self._output_names, self._keywords = sample, output_names, keywords
        self._by_keyword = _takes_keywords(self.module, list(sample))
        self.named_result = False
        config = getattr(self.module, "config", None)
        for name, value in {"return_dict": True, **overrides}.items():
            if hasattr(config, name):
                setattr(config, name, value)

    def forward(self, inputs: Tensors) -> Tensors:
        if self._by_keyword:
            result = self.module(**inputs, **self._keywords)
        else:
            result = self.module(*inputs.values(), **self._keywords)
        tensors = dict(_leaves("", result))
        self.named_result = _fields(result) is not None
        if self.named_result:
            return tensors
        names = [*self._output_names, *(f"output {index}" for index in range(len(self._output_names), len(tensors)))]
        return dict(zip(names, tensors.values(), strict=False))

    def inspect(self) -> Description:
        name = type(self.module).__name__
        try:
            results = self.try_inputs(self._sample)
        except MemoryError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in self._sample.items())
            raise OnnxproofError(
                f"{name} rejects the dummy inputs ({shapes}): {first_line(error)} "
                "Check the config's inputs and generators, and input_shapes."
            ) from error
        inputs = tuple(Input(key, array.dtype.name, "values", array.shape) for key, array in self._sample.items())
        return Description(Signature(None, inputs, tuple(map(Output, results))), f"{name}, in float32")


def _takes_keywords(module: torch.nn.Module, names: Sequence[str]) -> bool:
    """A graph's inputs may have been named at export, as `input` for `forward(x)`. Those go in order."""
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # TorchScript
        return True
    return any(each.kind is each.VAR_KEYWORD or each.name in names for each in parameters)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value):
        return vars(value)
    return dict(zip(value._fields, value, strict=True)) if hasattr(value, "_fields") else None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Nested results get dotted names, as in `attentions.0`."""
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    fields = _fields(value) or (dict(enumerate(value)) if isinstance(value, list | tuple) else {})
    for key, child in fields.items():
        yield from _leaves(f"{name}.{key}" if name else str(key), child)
