"""A module whose signature is learnt from samples. It may come from a function that returns it, or a saved program."""

import os
import sys
import traceback
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from onnxproof.cases.build import build_case
from onnxproof.cases.input_search import accepted_range
from onnxproof.cases.probes import Probe
from onnxproof.core.case import Case
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.options import LoadOptions, ModuleOptions
from onnxproof.core.report import Untested
from onnxproof.core.signature import Axis, Output, Signature
from onnxproof.detection.detect import plain_file
from onnxproof.sources.original import Description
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
from onnxproof.sources.pytorch.arithmetic import call_work
from onnxproof.sources.pytorch.original import Tensors, private_copy
from onnxproof.sources.pytorch.private_api import TYPE_CHECK, aten, expression_of

_WORK_PER_INPUT_ELEMENT = 1e4  # keeps huge inputs out of the budget of a module that multiplies nothing
_MODULE_NAME = "onnxproof_script"  # not the file's own, which may be that of an installed package
_LOADING_NOTE = (
    "Loading a .pt2 file can run code, even with its pickles held to tensors. Use only files that you trust."
)
_CODE_ENTRIES = ("custom_obj_", "opaque_obj_", "aotinductor")
_UNBOUNDED = 1 << 31
_TRUST_ADVICE = "If you trust the file, run again with --trust-remote-code."


@dataclass(frozen=True)
class Known:
    """What is known beside the samples. `declared` axes are a graph's or a program's, and `bounds` their ranges."""

    reference: str
    stated: object = None
    declared: AxisNames = field(default_factory=dict)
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
        raise OnnxproofError(
            f"{checkpoint.source} holds weights, and no code that runs them. Write a function that returns the module "
            "with its weights loaded, and give it as file.py:function."
        )
    if named.function is None:
        program = _load_program(named.path, options.hub.trust_remote_code)
        return _of_program(program, checkpoint.source, given, (_LOADING_NOTE,))
    model, samples, axes = _run_function(named.path, named.function)
    inputs = [*as_list(samples), *as_list(given.inputs)]
    given = replace(given, inputs=inputs, dynamic_axes=given.dynamic_axes or axes)
    return adopt_model(model, checkpoint, replace(options, module=given))


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> PlainOriginal:
    given = options.module
    if isinstance(model, torch.export.ExportedProgram):
        return _of_program(model, checkpoint.source, given, ())
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        raise OnnxproofError(f"{checkpoint.source} holds TorchScript. Give the module that it was compiled from.")
    module = private_copy(getattr(model, "_orig_mod", model))  # without the wrapper of torch.compile
    samples = _samples(module, checkpoint.source, given, [])
    reference = f"{type(module).__name__}, in eval mode and float32"
    return PlainOriginal(module, samples, Known(reference, given.dynamic_axes, _graph_axes(samples, given)))


def _of_program(
    program: torch.export.ExportedProgram, source: str, given: ModuleOptions, notes: tuple[str, ...]
) -> PlainOriginal:
    module = _program_module(program, source)
    example: list[object] = []
    if program.example_inputs:
        values, keywords = program.example_inputs
        positional = positional_names(module, len(values))
        example.append(ModuleCall(dict(zip(positional, values, strict=True)) | keywords, positional))
    samples = _samples(module, source, given, example)
    known = Known(f"the exported program itself, run by torch {torch.__version__}", given.dynamic_axes, notes=notes)
    return PlainOriginal(module, samples, _program_axes(program, samples, known))


def _samples(module: torch.nn.Module, source: str, given: ModuleOptions, own: list[object]) -> ModuleSamples:
    samples = [*own, *as_list(given.inputs)] or list(given.file_samples)
    if not samples:
        raise OnnxproofError(
            f"{source} does not say what it takes. Give samples of its arguments: inputs= in Python, or arrays "
            "with --inputs, such as a .npz file."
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


def _run_function(path: Path, name: str) -> tuple[Any, object, object]:
    """The module, samples and dynamic axes that `file.py:function` returns.

    Only for a child process, since the file's folder joins the import path.
    """
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    spec = spec_from_file_location(_MODULE_NAME, path)
    assert spec and spec.loader
    script = sys.modules[_MODULE_NAME] = module_from_spec(spec)
    torch.manual_seed(0)  # so that `verify` meets the same initial weights and samples as `export`
    try:
        spec.loader.exec_module(script)
        found = getattr(script, name, None)
        result = found() if callable(found) and not isinstance(found, torch.nn.Module) else found
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise OnnxproofError(
            f"{path}:{name} raised {type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: "
            f"{first_line(error).rstrip('.')}. It is called without arguments; --verbose shows the whole error."
        ) from error
    if found is None:
        own = [key for key, value in vars(script).items() if getattr(value, "__module__", None) == _MODULE_NAME]
        raise OnnxproofError(f"{path} has no {name}. Name a function that it defines: {', '.join(own) or 'none yet'}.")
    parts = result if isinstance(result, tuple) and 1 <= len(result) <= 3 else (result,)
    if not isinstance(parts[0], torch.nn.Module | torch.export.ExportedProgram):
        raise OnnxproofError(
            f"{path}:{name} returns a {type(parts[0]).__name__}. Return a PyTorch module, (module, samples) "
            "or (module, samples, dynamic_axes)."
        )
    module, samples, axes = (*parts, None, None)[:3]
    return module, samples, axes


def _load_program(path: Path, trusted: bool) -> torch.export.ExportedProgram:
    """Read a .pt2 file. Only for a child process, since it restricts unpickling for good."""
    if not trusted:
        with zipfile.ZipFile(path) as archive:
            code = [name for name in archive.namelist() if any(kind in name.lower() for kind in _CODE_ENTRIES)]
        if code:
            raise OnnxproofError(f"{path} holds pickled objects or compiled code ({code[0]}). {_TRUST_ADVICE}")
        # The loader has no such option, and this overrides each of its calls.
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except MemoryError:
        raise
    except Exception as error:
        if "weights only load failed" in str(error).lower():
            raise OnnxproofError(f"{path} holds pickles of more than tensors. {_TRUST_ADVICE}") from error
        raise OnnxproofError(
            f"torch {torch.__version__} cannot load {path}: {first_line(error).rstrip('.')}. "
            "Save it again with torch.export.save, using this version."
        ) from error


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
