"""Any PyTorch module as an original, with the inputs and output names that a config gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxproof.core.case import Arrays
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Input, Output, Signature
from onnxproof.sources.original import Description
from onnxproof.sources.plain.samples import CalledModule, ModuleCall, Slot, takes_keywords
from onnxproof.sources.pytorch.original import private_copy


class ModuleOriginal(CalledModule):
    """Its signature has the sizes of `sample`, and every tensor that the module gives."""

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
        positional = () if takes_keywords(module, list(sample)) else tuple(sample)
        call = ModuleCall({name: Slot(name) for name in sample} | dict(keywords), positional)
        super().__init__(private_copy(module), call, output_names)
        self._sample = sample
        config = getattr(self.module, "config", None)
        for name, value in {"return_dict": True, **overrides}.items():
            if hasattr(config, name):
                setattr(config, name, value)

    def inspect(self) -> Description:
        advice = "Check the config's inputs and generators, and input_shapes."
        results = self.try_sample("the dummy inputs", self._sample, advice)
        inputs = tuple(Input(key, array.dtype.name, "values", array.shape) for key, array in self._sample.items())
        signature = Signature(None, inputs, tuple(map(Output, results)))
        return Description(signature, f"{type(self.module).__name__}, in float32")
