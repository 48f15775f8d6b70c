"""A module whose signature is learnt from samples."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from onnxproof.cases.build import build_case
from onnxproof.cases.input_search import accepted_range
from onnxproof.cases.probes import Probe
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Untested
from onnxproof.core.signature import Axis, Output, Signature
from onnxproof.sources.original import Description
from onnxproof.sources.plain.call import CalledModule
from onnxproof.sources.plain.samples import InputAxis, ModuleSamples, input_like, name_axes, stated_axes
from onnxproof.sources.pytorch.cost import call_work
from onnxproof.sources.pytorch.original import Tensors

_WORK_PER_INPUT_ELEMENT = 1e4  # keeps huge inputs out of the budget of a module that multiplies nothing


@dataclass(frozen=True)
class Known:
    """What is known beside the samples. `declared` axes are a graph's or a program's, and `bounds` their ranges."""

    reference: str
    stated: object = None
    declared: Mapping[InputAxis, str] = field(default_factory=dict)
    bounds: Mapping[InputAxis, tuple[int, int | None]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


class PlainOriginal(CalledModule):
    def __init__(self, module: torch.nn.Module, samples: ModuleSamples, known: Known) -> None:
        super().__init__(module, samples.call)
        self._samples, self._known = samples, known

    def forward(self, inputs: Tensors) -> Tensors:
        """Renames an output that has the name of an input, which a graph does not allow."""
        results = super().forward(inputs)
        return {f"{name}_output" if name in self._samples.first else name: each for name, each in results.items()}

    def inspect(self) -> Description:
        samples, known = self._samples, self._known
        outputs = self._outputs()
        if any(isinstance(getattr(self.module, name, None), torch.Tensor) for name in (*samples.first, *outputs)):
            self.module = torch.nn.ModuleDict({"module": self.module})  # nor can a weight
        stated = stated_axes(known.stated or {}, samples.first, outputs)
        names = name_axes(list(samples.arrays.values()), stated, known.declared)
        signature, notes = self._with_limits(self._joined(names, stated), stated)
        signature = self._with_work(replace(signature, outputs=tuple(map(Output, outputs))))
        cases = () if samples.from_files else tuple(Case(*sample, real=True) for sample in samples.arrays.items())
        untested = tuple(_untested_sizes(signature))
        return Description(signature, known.reference, (*known.notes, *notes), samples=cases, untested=untested)

    def _outputs(self) -> list[str]:
        advice = (
            "Check it against forward's arguments. A list holds several samples; for several arguments, use a tuple."
        )
        found = {name: list(self.try_sample(name, arrays, advice)) for name, arrays in self._samples.arrays.items()}
        outputs = found["sample_1"]
        if not outputs:
            raise OnnxproofError(
                f"{type(self._called).__name__} returns no tensor. Return one, or a tuple, dict or dataclass of them."
            )
        if other := next((name for name, names in found.items() if names != outputs), None):
            raise OnnxproofError(
                f"{type(self._called).__name__} gives {', '.join(outputs)} for sample_1 and {', '.join(found[other])} "
                f"for {other}. One graph has one set of outputs: stack those whose number varies."
            )
        return outputs

    def _signature(self, names: Mapping[InputAxis, str]) -> tuple[Signature, list[str]]:
        first, axes = self._samples.first, dict[str, Axis]()
        for (name, index), axis in names.items():
            least, most = self._known.bounds.get((name, index), (1, None))
            kind = Axis("batch" if index == 0 and "batch" in axis else "length", first[name].shape[index])
            axes.setdefault(axis, replace(kind, minimum=least, maximum=most))
        described = [
            input_like(
                name,
                [arrays[name] for arrays in self._samples.arrays.values()],
                tuple(names.get((name, index), size) for index, size in enumerate(array.shape)),
            )
            for name, array in first.items()
        ]
        inputs = tuple(spec for spec, _ in described)
        return Signature(None, inputs, (), axes), [note for _, note in described if note]

    def _joined(self, names: dict[InputAxis, str], stated: Mapping[InputAxis, str]) -> dict[InputAxis, str]:
        """Joins axes that a graph declares apart and the module takes only together, such as two inputs' rows."""
        declared = [axis for place, axis in names.items() if place in self._known.declared and place not in stated]
        signature = self._signature(names)[0]
        stuck = [axis for axis in dict.fromkeys(declared) if self._limited(signature, axis) is None]
        first: dict[int, str] = {}
        same = {axis: first.setdefault(signature.axes[axis].size, axis) for axis in stuck}
        return {place: same.get(axis, axis) for place, axis in names.items()}

    def _with_limits(
        self, names: Mapping[InputAxis, str], stated: Mapping[InputAxis, str]
    ) -> tuple[Signature, list[str]]:
        signature, notes = self._signature(names)
        axes = {}
        for name, axis in signature.axes.items():
            seen = {signature.sizes_of(Case(*each).shapes)[name] for each in self._samples.arrays.items()}
            limited = self._limited(signature, name)
            if limited is None and len(seen) == 1:
                if name in stated.values():
                    raise OnnxproofError(
                        f"{type(self._called).__name__} takes {name} only at {axis.size}. Give that name to every "
                        "axis that must change with it, or leave it out of the dynamic axes."
                    )
                limited = replace(axis, dynamic=False)
                notes.append(f"{name} stays at {axis.size}, since the original takes no other size of it alone.")
            axes[name] = limited or axis
        return replace(signature, axes=axes), notes

    def _limited(self, signature: Signature, name: str) -> Axis | None:
        return accepted_range(signature.axes[name], partial(self._accepts, signature, name))

    def _accepts(self, signature: Signature, axis: str, size: int) -> bool:
        try:
            self.try_inputs(build_case(signature, Probe("trial", {axis: size}), seed=0).inputs)
        except MemoryError:
            raise
        except Exception:  # the user's code refuses in any way that it likes
            return False
        return True

    def _with_work(self, signature: Signature) -> Signature:
        with FlopCounterMode(display=False) as counter:
            self.try_inputs(self._samples.first)
        elements = sum(array.size for array in self._samples.first.values())
        work = max(counter.get_total_flops(), _WORK_PER_INPUT_ELEMENT * elements)
        return replace(signature, work=work, call_work=call_work(self.module))


def _untested_sizes(signature: Signature) -> Iterator[Untested]:
    if not signature.dynamic_axes:
        example = {signature.inputs[0].name: {0: "batch_size"}}
        yield Untested(
            what="other input sizes",
            why="every size is fixed at the sample's. To free some, give samples of different shapes, "
            f"or dynamic axes such as {example}",
        )
    for name, axis in signature.dynamic_axes.items():
        beyond = [
            *([f"below {axis.minimum}"] if axis.minimum > axis.multiple else []),
            *([f"above {axis.maximum}"] if axis.maximum else []),
            *([f"not a multiple of {axis.multiple}"] if axis.multiple > 1 else []),
        ]
        if beyond:
            yield Untested(what=f"{name} {' or '.join(beyond)}", why="the original rejects generated inputs there")
