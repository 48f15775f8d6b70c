"""An original that is a PyTorch module, and a module's state: copying it, restoring it, and which weights matter."""

import copy
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from onnxproof.core.case import Array, Arrays, Case, EncoderMemo
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_names import FIRST_LAYERS
from onnxproof.sources.original import Description, Original
from onnxproof.sources.pytorch.arithmetic import in_blocks, in_float64, perturbed, rounded, use_all_threads
from onnxproof.sources.pytorch.memory import Memory
from onnxproof.sources.pytorch.ties import OtherTies, TiesInOrder
from onnxproof.sources.pytorch.weights import weights_of
from onnxproof.sources.weights import Weight

Tensors = dict[str, torch.Tensor]
ModuleType = TypeVar("ModuleType", bound=torch.nn.Module)
ACCOUNTING = {"ignore_mismatched_sizes": True, "output_loading_info": True}
_MOST_GROUPS_TRIED_APART = 8
_MOST_WEIGHTS_COPIED = 1 << 26


class TorchOriginal(Original):
    """`module` is the root of all module and weight names. A subclass says how it is called."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._memos: dict[str, EncoderMemo[object]] = defaultdict(EncoderMemo)
        self._memory, self._sorts = Memory(), True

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

    def weights(self) -> list[Weight]:
        return weights_of(self.module)

    def forward_first_layers(self, case: Case, inputs: Tensors) -> Iterator[torch.Tensor]:
        """What each step leaves after the first layers. Only asked of an axis that has a `first_layers_share`."""
        raise NotImplementedError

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

    def run_with_other_ties(self, case: Case) -> Iterator[Arrays]:
        mode = OtherTies()
        steps = list(self._run(case, mode, EncoderMemo())) if self._sorts else []
        self._sorts = mode.sorted
        return iter(steps if self._sorts else ())

    def with_ties_in_order(self, *, widened: bool) -> AbstractContextManager[object]:
        return TiesInOrder(widened=widened)

    def carried_state(self, case: Case) -> list[str]:
        if not self._memory.changed:
            return []
        with torch.no_grad(), self._memory.forgetting(self.module):
            first = {name: each.clone() for name, each in self.forward(as_tensors(case.inputs)).items()}
            second = self.forward(as_tensors(case.inputs))
            same = all(
                each.shape == second[name].shape and torch.allclose(each, second[name], 1e-4, 1e-6, equal_nan=True)
                for name, each in first.items()
            )
        return [] if same else sorted(self._memory.changed)

    def rounding_gain(self, bits: int) -> float:
        return 1.0

    def run_apart(self, case: Case, arithmetic: AbstractContextManager[object], precise: bool) -> None:
        """For the sake of hooks, which may change what is computed: no result of it is remembered."""
        case = replace(case, real=False)  # a library's method for real samples may run again, with the rows reordered
        for _ in self._run(case, arithmetic, EncoderMemo(), np.float64 if precise else np.float32):
            pass

    def _run(
        self, case: Case, mode: AbstractContextManager[object], memo: EncoderMemo[object], floats: type = np.float32
    ) -> Iterator[Arrays]:
        wanted = {output.name for output in self.describe().signature.outputs}
        inputs = as_tensors(case.inputs, floats)
        with torch.no_grad(), self._memory.forgetting(self.module), mode:
            if case.first_layers_of:
                yield from ({FIRST_LAYERS: each.numpy().copy()} for each in self.forward_first_layers(case, inputs))
                return
            for outputs in self.forward_steps(case, inputs, memo):
                yield {name: tensor.detach().numpy().copy() for name, tensor in outputs.items() if name in wanted}

    def try_inputs(self, arrays: Mapping[str, Array]) -> Tensors:
        """One plain call that leaves no trace in the module."""
        with torch.no_grad(), self._memory.forgetting(self.module), in_blocks(self.module):
            return self.forward(as_tensors(arrays))


def as_tensors(arrays: Mapping[str, Array], floats: type = np.float32) -> Tensors:
    """Copies, since a model may write to its inputs."""
    return {
        name: torch.from_numpy(np.array(array, floats if array.dtype == np.float32 else array.dtype, order="C"))
        for name, array in arrays.items()
    }


def private_copy(module: ModuleType) -> ModuleType:
    """A copy that can be set to eval mode, traced and cut without the caller noticing.

    It is in float32 on the CPU. A large module's weights that are so already are shared, not copied.
    """
    replacements: dict[int, Any] = {}
    is_small = sum(each.numel() for each in module.parameters()) <= _MOST_WEIGHTS_COPIED
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            raise OnnxproofError(f"The weight {name} is on the meta device. Load the whole model, or give its folder.")
        values = _float32(parameter).clone() if is_small else _float32(parameter)  # forward may write to them
        replacements[id(parameter)] = torch.nn.Parameter(values, requires_grad=False)
    for buffer in module.buffers():
        replacements[id(buffer)] = _float32(buffer).clone()
    for child in module.modules():
        for value in vars(child).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses these
                replacements[id(value)] = _float32(value)
    try:
        copied = copy.deepcopy(module, replacements).eval()
    except Exception as error:
        raise OnnxproofError(
            f"{type(module).__name__} cannot be copied ({first_line(error)}). Save it, and give its folder."
        ) from error
    for child in copied.modules():
        if isinstance(child, torch.jit.ScriptModule):  # which copies its own weights
            child.float().cpu()
    return copied


def _float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def unloaded_weights(outcome: Mapping[str, Any]) -> frozenset[str]:
    """The weights that `from_pretrained`, given `ACCOUNTING`, found missing or of another shape."""
    mismatched = (entry if isinstance(entry, str) else entry[0] for entry in outcome["mismatched_keys"])
    return frozenset({*outcome["missing_keys"], *mismatched})


def needed_weights(root: torch.nn.Module, missing: Collection[str], run: Callable[[], Tensors]) -> list[str]:
    """The `missing` weights that reach an output, which shows when making them NaN changes it."""
    state = root.state_dict()
    groups: dict[str, list[str]] = {}
    for name in sorted(missing):
        if name in state and state[name].is_floating_point():
            groups.setdefault(name.rpartition(".")[0], []).append(name)
    if not groups:
        return []
    trials = list(groups.values())
    if len(trials) > _MOST_GROUPS_TRIED_APART:
        trials = [[name for group in trials for name in group]]
    saved = {name: state[name].clone() for group in trials for name in group}
    try:
        for name in saved:  # weights that were never initialised may hold anything, NaN included
            state[name].nan_to_num_(0, 0, 0).clamp_(-1, 1)
        before = run()
        return [name for group in trials if _changes([state[name] for name in group], run, before) for name in group]
    finally:
        for name, tensor in saved.items():
            state[name].copy_(tensor)


def _changes(weights: list[torch.Tensor], run: Callable[[], Tensors], before: Tensors) -> bool:
    kept = [weight.clone() for weight in weights]
    try:
        for weight in weights:
            weight.fill_(torch.nan)
        after = run()
        return not all(torch.allclose(after[name], value, rtol=1e-3, atol=1e-3) for name, value in before.items())
    except (RuntimeError, ValueError, IndexError):
        return True
    finally:
        for weight, value in zip(weights, kept, strict=True):
            weight.copy_(value)
