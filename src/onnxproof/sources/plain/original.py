"""A module whose signature is learnt from samples. It may come from a function that returns it, or a saved program."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from onnxproof.cases.build import build_case
from onnxproof.cases.input_search import accepted_range
from onnxproof.cases.probes import Probe
from onnxproof.core.case import Arrays, Case
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions, ModuleOptions
from onnxproof.core.report import Untested
from onnxproof.core.signature import Axis, Output, Signature
from onnxproof.core.text import some_of
from onnxproof.detection.detect import plain_file
from onnxproof.detection.torch_files import bare_weights_error, content_of
from onnxproof.sources.original import Description
from onnxproof.sources.plain.files import load_pickled_module, load_program, load_torchscript, run_function
from onnxproof.sources.plain.samples import (
    AxisNames,
    CalledModule,
    InputAxis,
    ModuleCall,
    ModuleSamples,
    as_list,
    input_like,
    name_axes,
    positional_names,
    read_samples,
    stated_axes,
)
from onnxproof.sources.plain.state import Calls, holding, replaceable_tensors
from onnxproof.sources.pytorch.arithmetic import call_work
from onnxproof.sources.pytorch.original import Tensors, private_copy
from onnxproof.sources.pytorch.private_api import TYPE_CHECK, aten, expression_of

_WORK_PER_INPUT_ELEMENT = 1e4  # keeps huge inputs out of the budget of a module that multiplies nothing
_LOADING_NOTE = (
    "Loading a .pt2 file can run code, even with its pickles held to tensors. Use only files that you trust."
)
_UNBOUNDED = 1 << 31
_TORCHSCRIPT_NOTE = "A TorchScript file is a program, and PyTorch ran it. Use only files that you trust."
_MOST_SHOWN = 8
_OF_STATE = "_state"  # ends the name of a buffer's input, if an argument has the buffer's own
STATE_FILE = "initial_state.npz"


@dataclass(frozen=True)
class Known:
    """What is known beside the samples. `declared` axes are a graph's or a program's, and `bounds` their ranges."""

    reference: str
    stated: object = None
    declared: AxisNames = field(default_factory=dict)
    bounds: Mapping[InputAxis, tuple[int, int | None]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()


class PlainOriginal(CalledModule):
    def __init__(self, module: torch.nn.Module, samples: ModuleSamples, known: Known) -> None:
        super().__init__(module, samples.call)
        self._samples, self._known, self._arguments = samples, known, tuple(samples.first)
        self._initial_state, self._usual_names = Arrays(), list[str]()
        self._hide_weights_named((*self._arguments, *known.output_names))

    def forward(self, inputs: Tensors) -> Tensors:
        """The state is handed in and out. An output is renamed if it has an input's name, which no graph allows."""
        given = {path: inputs[name] for name, path in self._state_inputs(inputs).items()}
        with holding(self._called, given) as state:
            results, after = self._own_results(inputs), state()
        results = {f"{name}_output" if name in inputs else name: each for name, each in results.items()}
        for name, path in self._state_inputs(inputs).items():
            results[_unused(f"{name}_output", results)] = after[path]
        return results

    def _hide_weights_named(self, names: Collection[str]) -> None:
        """A graph's weight cannot have the name of an input or output."""
        if any(isinstance(getattr(self.module, name, None), torch.Tensor) for name in names):
            self.module = torch.nn.ModuleDict({"module": self.module})

    def _paths_of(self, names: Collection[str]) -> set[str]:
        return {name if self.module is self._called else name.removeprefix("module.") for name in names}

    def _own_results(self, inputs: Tensors) -> Tensors:
        results, names = super().forward(inputs), self._known.output_names
        self._default_names = list(results)
        if lacking := [name for name in self._usual_names if name not in results]:  # as `chunk` of too few values
            raise ValueError(f"it gives no {lacking[0]} there, and one graph has one set of outputs")
        if self._usual_names and (extra := [name for name in results if name not in self._usual_names]):
            raise ValueError(f"it also gives {extra[0]} there, and one graph has one set of outputs")
        return dict(zip([*names, *list(results)[len(names) :]], results.values(), strict=False))

    def _state_inputs(self, inputs: Collection[str]) -> dict[str, str]:
        """Each buffer's path, by the name of its input."""
        paths = {name + _OF_STATE: name for name in self._arguments}
        return {name: paths.get(name, name) for name in inputs if name not in self._arguments}

    def inspect(self) -> Description:
        known, own_outputs = self._known, self._outputs()
        dropped, given, own = self.dropped, known.output_names, self._default_names
        self._usual_names = own
        if len(given) > len(own) or len(own_outputs) < len(own) or set(given) & set(self._arguments):
            raise OnnxproofError(
                f"--output-names is '{','.join(given)}', and the outputs are {', '.join(own)}. Give at most a name "
                "for each, which no input or other output has."
            )
        state_axes = self._add_state()
        samples, outputs = self._samples, self._outputs() if self._initial_state else own_outputs
        self._hide_weights_named(own_outputs)
        stated = state_axes | stated_axes(known.stated or {}, samples.first, outputs)
        names = name_axes(list(samples.arrays.values()), stated, known.declared)
        signature, notes = self._with_limits(self._joined(names, stated), stated)
        signature = self._with_work(replace(signature, outputs=tuple(map(Output, outputs))))
        if not self._state_matters:  # such as a count of the calls, which someone else's graph may well lack
            inputs = tuple(replace(spec, optional=spec.name in self._initial_state) for spec in signature.inputs)
            results = tuple(Output(name, optional=name not in own_outputs) for name in outputs)
            signature = replace(signature, inputs=inputs, outputs=results)
        cases = () if samples.from_files else tuple(Case(*sample, real=True) for sample in samples.arrays.items())
        if self._initial_state:
            pairs = zip(self._initial_state, outputs[len(own_outputs) :], strict=True)
            shapes = some_of([str(list(array.shape)) for array in self._initial_state.values()])
            start = f"the arrays in {STATE_FILE}" if self._starts_with_values else f"zeros of the shape {shapes}"
            notes.append(
                f"forward changes {some_of(self._initial_state)}, so the graph takes that state and gives it back: "
                f"feed {some_of([f'{output} as the next {name}' for name, output in pairs])}, and start with {start}."
            )
        if dropped:
            notes.append(f"A graph gives only tensors, so it lacks these results: {some_of(dropped, _MOST_SHOWN)}.")
        untested = tuple(_untested_sizes(signature))
        is_torchscript = any(isinstance(each, torch.jit.ScriptModule) for each in self.module.modules())
        notes = [*known.notes, *notes]
        return Description(
            signature,
            known.reference,
            tuple(notes),
            samples=cases,
            untested=untested,
            is_torchscript=is_torchscript,
            initial_state=self._initial_state,
        )

    def _add_state(self) -> dict[InputAxis, str]:
        """Add calls in a row to the samples, with the state that the module itself had. Returns its named axes."""
        samples, first = self._samples, self._samples.first
        calls = self._calls = Calls(self._called, self._own_results, first)
        changed = self._paths_of(self._memory.changed) & replaceable_tensors(self._called)
        paths, self._state_matters = calls.carried(changed) if changed else ([], False)
        steps = calls.in_a_row(paths) if paths else []
        if not steps or any(step.after[x].ndim != step.before[x].ndim for step in steps for x in paths):
            return {}
        names = {path: path + _OF_STATE if path in first else path for path in paths}
        stated = {name: axes for name, axes in _as_mapping(self._known.stated).items() if name in first}
        own_axes = name_axes(list(samples.arrays.values()), stated_axes(stated, first, ()), self._known.declared)
        axes: dict[InputAxis, str] = {}
        for axis in dict.fromkeys(own_axes.values()):
            grown = _grown(first, [place for place, name in own_axes.items() if name == axis])
            following = calls.following(paths, first, grown)
            # A state that takes the size of the batch, say, and starts as one row that is broadcast.
            stays = [(x, at) for x, at in following if len({step.after[x].shape[at] for step in steps}) == 1]
            axes |= {(names[x], at): axis for x, at in stays if steps[0].before[x].shape[at] == 1}
        self._initial_state = {names[path]: steps[0].before[path] for path in paths}

        def started(arrays: Arrays) -> Arrays:
            sizes = {axis: arrays[name].shape[index] for (name, index), axis in own_axes.items()}
            shapes = {
                name: [sizes.get(axes.get((name, index), ""), size) for index, size in enumerate(array.shape)]
                for name, array in self._initial_state.items()
            }
            return arrays | {name: np.broadcast_to(self._initial_state[name], x).copy() for name, x in shapes.items()}

        later = {
            f"call_{number}": step.inputs | {names[path]: step.before[path] for path in paths}
            for number, step in enumerate(steps[1:], 2)
        }
        arrays = {name: started(each) for name, each in samples.arrays.items()} | later
        # The usual sizes are the first sample's, and a state that grows may start empty.
        usual = next((name for name, each in arrays.items() if all(x.size for x in each.values())), "sample_1")
        self._samples = ModuleSamples(samples.call, {usual: arrays[usual]} | arrays)
        return axes

    @property
    def _starts_with_values(self) -> bool:
        return any(array.any() for array in self._initial_state.values())

    def complete_side_files(self, folder: Path) -> None:
        if self.describe() and self._starts_with_values:
            folder.mkdir(parents=True, exist_ok=True)
            np.savez(folder / STATE_FILE, allow_pickle=False, **self._initial_state)

    def carried_state(self, case: Case) -> list[str]:
        """What it remembers beside the state that the graph takes, such as a count that is a Python number."""
        paths = list(self._state_inputs(self._initial_state).values())
        others = self._paths_of(self._memory.changed | self._memory.reassigned) - set(paths)
        if not (paths or others):
            return []
        if self._calls.are_explained_by(paths):
            numbers = self._paths_of(self._memory.reassigned)
            return self._calls.counters(numbers) if numbers else []
        return sorted(others) or [f"more than {some_of(paths)}"]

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

    def _signature(self, names: AxisNames) -> tuple[Signature, list[str]]:
        first, axes = self._samples.first, dict[str, Axis]()
        for (name, index), axis in names.items():
            least, most = self._known.bounds.get((name, index), (1, None))
            kind = Axis("batch" if index == 0 and "batch" in axis else "length", first[name].shape[index])
            axes.setdefault(axis, replace(kind, minimum=least, maximum=most))
        described = []
        for name, array in first.items():
            shape = tuple(names.get((name, index), size) for index, size in enumerate(array.shape))
            spec, note = input_like(name, [arrays[name] for arrays in self._samples.arrays.values()], shape)
            described.append((replace(spec, descending=self.needs_descending(first, name)), note))
        return Signature(None, tuple(spec for spec, _ in described), (), axes), [note for _, note in described if note]

    def _joined(self, names: dict[InputAxis, str], stated: AxisNames) -> dict[InputAxis, str]:
        """Joins axes that a graph declares apart and the module takes only together, such as two inputs' rows."""
        declared = [axis for place, axis in names.items() if place in self._known.declared and place not in stated]
        signature = self._signature(names)[0]
        stuck = [axis for axis in dict.fromkeys(declared) if self._limited(signature, axis) is None]
        first: dict[int, str] = {}
        same = {axis: first.setdefault(signature.axes[axis].size, axis) for axis in stuck}
        return {place: same.get(axis, axis) for place, axis in names.items()}

    def _with_limits(self, names: AxisNames, stated: AxisNames) -> tuple[Signature, list[str]]:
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
            axes[name] = replace(limited or axis, asked_dynamic=name in stated.values())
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


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _as_mapping(stated: object) -> Mapping[str, object]:
    return stated if isinstance(stated, Mapping) else {}


def _grown(arrays: Arrays, places: list[InputAxis]) -> Arrays:
    """Twice as large along these axes."""
    grown = dict(arrays)
    for name, index in places:
        grown[name] = np.concatenate([grown[name]] * 2, index)
    return grown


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


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> PlainOriginal:
    named, given = plain_file(checkpoint.source), options.module
    if named is None:
        raise bare_weights_error(folder / checkpoint.weights[0])
    trusted = options.hub.trust_remote_code
    if named.function is None and named.path.suffix.lower() == ".pt2":
        return _of_program(load_program(named.path, trusted), checkpoint.source, options, (_LOADING_NOTE,))
    if named.function is None and content_of(named.path) == "torchscript":
        return _of_module(load_torchscript(named.path, trusted), checkpoint.source, options, (_TORCHSCRIPT_NOTE,))
    if named.function is None:
        return adopt_model(load_pickled_module(named.path, trusted), checkpoint, options)
    model, samples, axes = run_function(named.path, named.function)
    inputs = [*as_list(samples), *as_list(given.inputs)]
    given = replace(given, inputs=inputs, dynamic_axes=given.dynamic_axes or axes)
    return adopt_model(model, checkpoint, replace(options, module=given))


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> PlainOriginal:
    if isinstance(model, torch.export.ExportedProgram):
        return _of_program(model, checkpoint.source, options, ())
    return _of_module(model, checkpoint.source, options, ())


def _of_module(model: Any, source: str, options: LoadOptions, notes: tuple[str, ...]) -> PlainOriginal:
    module = private_copy(getattr(model, "_orig_mod", model))  # without the wrapper of torch.compile
    given, samples = options.module, _samples(module, source, options, [])
    name = (
        f"{module.original_name} in TorchScript"
        if isinstance(module, torch.jit.ScriptModule)
        else type(module).__name__
    )
    known = Known(f"{name}, in eval mode and float32", given.dynamic_axes, _graph_axes(samples, given), notes=notes)
    return PlainOriginal(module, samples, replace(known, output_names=options.output_names))


def _of_program(
    program: torch.export.ExportedProgram, source: str, options: LoadOptions, notes: tuple[str, ...]
) -> PlainOriginal:
    module = _program_module(program, source)
    example: list[object] = []
    if program.example_inputs:
        values, keywords = program.example_inputs
        positional = positional_names(module, len(values))
        example.append(ModuleCall(dict(zip(positional, values, strict=True)) | keywords, positional))
    samples, given = _samples(module, source, options, example), options.module
    known = Known(f"the exported program itself, run by torch {torch.__version__}", given.dynamic_axes, notes=notes)
    return PlainOriginal(
        module, samples, _program_axes(program, samples, replace(known, output_names=options.output_names))
    )


def _samples(module: torch.nn.Module, source: str, options: LoadOptions, own: list[object]) -> ModuleSamples:
    samples = [*own, *as_list(options.module.inputs)] or list(options.module.file_samples)
    if not samples and options.input_shapes:
        random = np.random.default_rng(0)
        samples = [{name: random.standard_normal(shape, np.float32) for name, shape in options.input_shapes.items()}]
    if not samples:
        names = positional_names(module, 1)
        raise OnnxproofError(
            f"{source} does not say what it takes. Give samples of its arguments: inputs= in Python, or arrays "
            f"with --inputs, such as a .npz file. For floats, --input-shapes {names[0]}:[1,3,224,224] is enough."
        )
    return read_samples(module, samples)


def _graph_axes(samples: ModuleSamples, given: ModuleOptions) -> dict[InputAxis, str]:
    """The axes that a graph declares dynamic. They are tried at other sizes even where the samples do not vary."""
    shapes, first = dict(given.graph_shapes), samples.first
    if len(shapes) == len(first) == 1:
        shapes = dict(zip(first, shapes.values(), strict=True))
    return {
        (name, index): size or f"{name}_axis_{index}"
        for name, array in first.items()
        if len(shapes.get(name, ())) == array.ndim
        for index, size in enumerate(shapes.get(name, ()))
        if not isinstance(size, int)
    }


def _program_module(program: torch.export.ExportedProgram, source: str) -> torch.nn.Module:
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            continue
        if value.device.type != "cpu" or (value.is_floating_point() and value.dtype != torch.float32):
            raise OnnxproofError(
                f"{source} has {node.name} as {value.dtype} on {value.device}, and a program's types are fixed. "
                "Export the module in float32 on the CPU, or give the module itself."
            )
    module: torch.fx.GraphModule = program.module()
    # These compute nothing, and would refuse the float64 run that measures rounding.
    check = aten(TYPE_CHECK)
    for node in [node for node in module.graph.nodes if node.target is check]:
        module.graph.erase_node(node)
    module.recompile()
    return module


def _program_axes(program: torch.export.ExportedProgram, samples: ModuleSamples, known: Known) -> Known:
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    given = (values.get(str(name)) for name in program.graph_signature.user_inputs)
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    declared: dict[InputAxis, str] = {}
    bounds: dict[InputAxis, tuple[int, int | None]] = {}
    for name, tensor in zip(samples.first, tensors, strict=False):
        for index, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and expression_of(size).free_symbols:
                declared[name, index] = str(expression_of(size))
                if limits := program.range_constraints.get(expression_of(size)):
                    # A lower end of 2 is the tracer's own, and the program does not hold inputs to it.
                    least = int(limits.lower) if limits.lower > 2 else 1
                    bounds[name, index] = least, int(limits.upper) if limits.upper < _UNBOUNDED else None
    return replace(known, declared=declared, bounds=bounds)
