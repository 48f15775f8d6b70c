"""Any PyTorch module as an original: arguments go in as a Call says, and every tensor that comes out has a name."""

from collections.abc import Sequence

import torch

from onnxproof.core.case import Arrays
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.sources.plain.call import Call
from onnxproof.sources.plain.nesting import leaves, named_fields
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal


class CalledModule(TorchOriginal):
    """A result without names gets `output_names`, in order. `named_result` says which kind the last one was."""

    def __init__(self, module: torch.nn.Module, call: Call, output_names: Sequence[str] = ()) -> None:
        super().__init__(module)
        self._called, self._call, self._output_names = module, call, output_names
        self.named_result = False

    def forward(self, inputs: Tensors) -> Tensors:
        result = self._call.make(self._called, inputs)
        tensors = {path: leaf for path, leaf in leaves("", result) if isinstance(leaf, torch.Tensor)}
        self.named_result = named_fields(result) is not None
        if self.named_result:
            return tensors
        by_place = [f"output_{path}" if path else "output" for path in tensors]
        return dict(zip([*self._output_names, *by_place[len(self._output_names) :]], tensors.values(), strict=False))

    def try_sample(self, what: str, arrays: Arrays, advice: str) -> Tensors:
        try:
            return self.try_inputs(arrays)
        except MemoryError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in arrays.items())
            cause = first_line(error).rstrip(".")
            raise OnnxproofError(
                f"{type(self._called).__name__} rejects {what} ({shapes}): {cause}. {advice}"
            ) from error
