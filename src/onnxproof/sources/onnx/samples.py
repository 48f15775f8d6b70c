"""Cases for a graph that the probes cannot feed: the user's own with variations, or made up from the declared types."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx

from onnxproof.cases.fit import by_input_name, require_known
from onnxproof.comparison.arrays import arithmetic_dtype
from onnxproof.comparison.container_files import as_declared
from onnxproof.core.case import Array, ArraySample, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Axis, Input, Output, Signature
from onnxproof.core.values import as_text, boxed, is_container, is_narrow, is_text, unboxed
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.sources.onnx.usage import Usage

_SIZES = (3, 1, 2, 7, 16)
_FLOAT_RANGES = ((-2.5, 2.5), (0.1, 1.0))
_INTEGER_RANGES = ((0, 7), (0, 1))
_VARIATIONS, _MOST_SAMPLES_VARIED = 4, 3
_MOST_ELEMENTS = 1 << 22


def takes_probes(graph: GraphFile) -> bool:
    """Whether each input is a tensor that the probes can make: of NumPy's numbers or of strings, and not empty."""
    types = graph.types
    return all(
        types[port.name].HasField("tensor_type") and _is_ordinary(np.dtype(port.dtype)) and 0 not in (port.shape or ())
        for port in graph.inputs
    )


def _is_ordinary(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufO" and not is_narrow(dtype)


def signature_of(graph: GraphFile, task: str | None, shapes: Mapping[str, Sequence[int]]) -> Signature:
    """A signature in which no axis is dynamic: each open one has its size in `shapes`."""
    inputs = []
    axes: dict[str, Axis] = {}
    for port in graph.inputs:
        sizes = dict(enumerate(shapes.get(port.name, ())))
        declared = (None,) * len(sizes) if port.shape is None else port.shape
        shape = tuple(size if isinstance(size, int) else f"{port.name}[{at}]" for at, size in enumerate(declared))
        named = ((axis, sizes.get(at) or 1) for at, axis in enumerate(shape) if isinstance(axis, str))
        axes |= {axis: Axis("length", size, dynamic=False) for axis, size in named}
        inputs.append(Input(port.name, port.dtype, "values", shape))
    return Signature(task, tuple(inputs), tuple(Output(port.name) for port in graph.outputs), axes)


def given_cases(graph: GraphFile, declared: Signature, samples: Sequence[ArraySample]) -> list[Case]:
    """The user's values as they are, in the graph's types. An optional that a sample lacks is absent."""
    cases: dict[str, Case] = {}
    for sample in samples:
        arrays, inputs, types = by_input_name(declared, sample), {}, graph.types
        require_known(declared, sample.source, arrays)
        for port in graph.inputs:
            if port.name not in arrays and not types[port.name].HasField("optional_type"):
                raise OnnxproofError(f"{sample.source} lacks {port.name}, which the model needs. Add it.")
            array = as_declared(arrays.get(port.name, boxed(None)), types[port.name])
            inputs[port.name] = _converted(array, types[port.name], f"{port.name} in {sample.source}")
        name = f"{sample.source} ({len(cases) + 1})" if sample.source in cases else sample.source
        cases[name] = Case(name, inputs, real=True)
    return list(cases.values())


def _converted(array: Array, kind: onnx.TypeProto, what: str) -> Array:
    """A file of arrays gives a sequence as one tensor, with an item in each row."""
    if is_container(array):
        return array
    if kind.HasField("optional_type"):
        return _converted(array, kind.optional_type.elem_type, what)
    if kind.HasField("sequence_type") and array.ndim:
        return boxed([_converted(np.array(row), kind.sequence_type.elem_type, what) for row in array])
    if kind.tensor_type.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise OnnxproofError(f"{what} is a tensor, and the model takes a sequence or a map. Save that as a .pb file.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    if array.dtype == dtype:
        return array
    if dtype.hasobject and is_text(array):
        return as_text(array)
    if not dtype.hasobject and not is_text(array):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if "float" in dtype.name or np.array_equal(converted.astype(array.dtype), array):
            return converted
    wanted = "strings" if dtype.hasobject else dtype.name
    raise OnnxproofError(f"{what} holds {array.dtype.name} values, and the model takes {wanted}. Save it as that.")


def variations(cases: Sequence[Case]) -> Iterator[Case]:
    """The first cases with other floats within the range of each tensor. Integers are often sizes or axes, and stay."""
    generator = np.random.default_rng(0)

    def varied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(varied, value))
        if not isinstance(value, np.ndarray) or "float" not in value.dtype.name:
            return value
        wide = value.astype(arithmetic_dtype(value.dtype))
        finite = wide[np.isfinite(wide)].astype(np.float64) / 2  # so that the range's width is finite too
        drawn = 2 * generator.uniform(finite.min(), finite.max(), value.shape) if finite.size else wide
        return np.asarray(drawn).astype(value.dtype)

    for case in cases[:_MOST_SAMPLES_VARIED]:
        has_floats = any("float" in each.dtype.name or is_container(each) for each in case.inputs.values())
        for number in range(1, 1 + _VARIATIONS * has_floats):
            inputs = {name: boxed(varied(unboxed(array))) for name, array in case.inputs.items()}
            yield Case(f"{case.name}, variation {number}", inputs)


def made_up_cases(usage: Usage) -> Iterator[Case]:
    """Cases in which every open axis and every sequence has one size, and one without the optionals."""
    graph, generator = usage.graph, np.random.default_rng(0)
    types = {port.name: graph.types[port.name] for port in graph.inputs}
    for size in _SIZES:
        for level, name in enumerate((f"size={size}", f"size={size}, small values")):
            maker = _Maker(usage, size, level, generator)
            inputs = {each: boxed(maker.value(each, kind)) for each, kind in types.items()}
            yield Case(name, inputs)
            for absent in (each for each, kind in types.items() if kind.HasField("optional_type")):
                yield Case(f"{name}, no {absent}", inputs | {absent: boxed(None)})


@dataclass(frozen=True)
class _Maker:
    """Makes values of one `size`, from the ranges at `level`."""

    usage: Usage
    size: int
    level: int
    generator: np.random.Generator

    def value(self, name: str, kind: onnx.TypeProto) -> Any:
        match kind.WhichOneof("value"):
            case "optional_type":
                return self.value(name, kind.optional_type.elem_type)
            case "sequence_type":
                return [self.value(name, kind.sequence_type.elem_type) for _ in range(self.size)]
            case "map_type":
                is_named = kind.map_type.key_type == onnx.TensorProto.STRING
                keys = self.usage.words_for(name) if is_named else self.usage.integer_keys_for(name)
                element = kind.map_type.value_type.tensor_type.elem_type
                return dict(zip(keys, self._tensor(name, element, [len(keys)]).tolist(), strict=True))
        tensor = kind.tensor_type
        sizes = [each.dim_value if each.HasField("dim_value") else -1 for each in tensor.shape.dim]
        shape = [self.size if size < 0 else size for size in (sizes if tensor.HasField("shape") else [-1, -1])]
        return self._tensor(name, tensor.elem_type, shape)

    def _tensor(self, name: str, element: int, shape: list[int]) -> Array:
        if element not in onnx.helper.get_all_tensor_dtypes() or prod(shape) > _MOST_ELEMENTS:
            raise OnnxproofError(
                f"No value can be made up for {name} of {self.usage.graph.path}. Give some with --inputs."
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
        if dtype.hasobject:
            return as_text(np.asarray(self.generator.choice(self.usage.words_for(name), shape)))
        if "float" in dtype.name:
            return np.asarray(self.generator.uniform(*_FLOAT_RANGES[self.level], shape)).astype(dtype)
        low, high = _INTEGER_RANGES[-1 if dtype.kind == "b" else self.level]
        return np.asarray(self.generator.integers(low, high + 1, shape)).astype(dtype)
