"""An original that is a PyTorch module."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
import torch

from onnxproof.core.case import Array, Arrays, Case, EncoderMemo
from onnxproof.sources.original import Description, Original
from onnxproof.sources.pytorch.arithmetic import in_float64, perturbed, rounded
from onnxproof.sources.pytorch.cost import in_blocks, use_all_threads
from onnxproof.sources.pytorch.module_state import restored_afterwards

Tensors = dict[str, torch.Tensor]


class TorchOriginal(Original):
    """`module` is the root of all module and weight names. A subclass says how it is called."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._memos: dict[str, EncoderMemo[object]] = defaultdict(EncoderMemo)

    @abstractmethod
    def forward(self, inputs: Tensors) -> Tensors:
        """One call, as users make it. This is also what a model of one graph is traced through."""

    @abstractmethod
    def inspect(self) -> Description:
        """Work out the signature, by trying inputs where need be."""

    def for_export(self) -> "TorchOriginal":
        """What is traced, and whose weights are written. Making it must leave this original as it is."""
        return self

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        yield self.forward(inputs)

    def describe(self) -> Description:
        return self._description

    @cached_property
    def _description(self) -> Description:
        use_all_threads()
        return self.inspect()

    def run(self, case: Case) -> Iterator[Arrays]:
        return self._run(case, in_blocks(self.module), self._memos["float32"])

    def run_precisely(self, case: Case) -> Iterator[Arrays]:
        steps = self._run(case, in_float64(), self._memos["float64"], np.float64)
        try:
            first = next(steps)
        except (RuntimeError, TypeError):  # an operator with no float64 kernel
            yield from self.run_perturbed(case, draw=0)
        else:
            yield first
            yield from steps

    def run_perturbed(self, case: Case, draw: int) -> Iterator[Arrays]:
        return self._run(case, perturbed(self.module, draw), EncoderMemo())

    def run_rounded(self, case: Case, bits: int, draw: int) -> Iterator[Arrays]:
        return self._run(case, rounded(self.module, bits, draw), EncoderMemo())

    def rounding_gain(self, bits: int) -> float:
        return 1.0

    def run_apart(self, case: Case, arithmetic: AbstractContextManager[object], precise: bool) -> None:
        """For the sake of hooks, which may change what is computed: no result of it is remembered."""
        for _ in self._run(case, arithmetic, EncoderMemo(), np.float64 if precise else np.float32):
            pass

    def _run(
        self,
        case: Case,
        arithmetic: AbstractContextManager[object],
        memo: EncoderMemo[object],
        floats: type = np.float32,
    ) -> Iterator[Arrays]:
        wanted = {output.name for output in self.describe().signature.outputs}
        inputs = as_tensors(case.inputs, floats)
        with torch.no_grad(), restored_afterwards(self.module), arithmetic:
            for outputs in self.forward_steps(case, inputs, memo):
                yield {name: tensor.detach().numpy().copy() for name, tensor in outputs.items() if name in wanted}

    def try_inputs(self, arrays: Mapping[str, Array]) -> Tensors:
        """One plain call that leaves no trace in the module."""
        with torch.no_grad(), restored_afterwards(self.module), in_blocks(self.module):
            return self.forward(as_tensors(arrays))


def as_tensors(arrays: Mapping[str, Array], floats: type = np.float32) -> Tensors:
    """Copies, since a model may write to its inputs."""
    return {
        name: torch.from_numpy(np.array(array, floats if array.dtype == np.float32 else array.dtype, order="C"))
        for name, array in arrays.items()
    }
