"""Makes cases that suit a signature from a processor's results, or from the user's arrays, shapes and ranges."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from onnxproof.cases.build import build_case, positions_from, require_runnable_size, resolve_sizes, shape_of
from onnxproof.cases.given import EVERY_INPUT, Range, Shapes
from onnxproof.cases.probes import DECODE_STEPS, Probe
from onnxproof.comparison.arrays import arithmetic_dtype
from onnxproof.core.case import Array, Arrays, ArraySample, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import DECODER_TOKENS
from onnxproof.core.report import Untested
from onnxproof.core.signature import Input, Signature
from onnxproof.core.values import as_text, is_container, is_narrow, is_text

FILLED_ROLES = ("mask", "segments", "positions")
_SHAPES_FLAG = "--input-shapes"
_RANGE_FLAG = "--val-range"


def fit_sample(signature: Signature, name: str, arrays: Arrays, seed: int) -> Case:
    """Cut or pad to the sizes that the axes allow, and make the inputs that the processor does not."""
    given = signature.sizes_of({key: array.shape for key, array in arrays.items()})
    sizes = resolve_sizes(signature, {axis: signature.axes[axis].nearest(size) for axis, size in given.items()})
    inputs = dict(build_case(signature, Probe(name, sizes), seed).inputs)
    arrays = _with_left_padding_cut_first(arrays, inputs)
    for spec in signature.inputs:
        if spec.name in arrays:
            inputs[spec.name] = _resized(signature, spec, arrays[spec.name], shape_of(spec, sizes)).astype(spec.dtype)
        elif spec.role == "segments":
            inputs[spec.name] = np.zeros_like(inputs[spec.name])
    if signature.media:  # the original gets all that its processor made
        types = {spec.name: spec.dtype for spec in signature.media.inputs}
        inputs |= {key: np.asarray(each, types.get(key)) for key, each in arrays.items() if key not in inputs}
    if signature.decoding and not signature.decoding.takes_left_padding and "attention_mask" in inputs:
        inputs = _padded_on_the_right(inputs)
    for spec in signature.inputs:
        if spec.role == "positions" and spec.name not in arrays and "attention_mask" in inputs:
            inputs[spec.name] = positions_from(inputs["attention_mask"]).astype(spec.dtype)
    return Case(name, inputs, decode_steps(signature, inputs), real=True)


def _with_left_padding_cut_first(arrays: Arrays, wanted: Arrays) -> Arrays:
    """Cuts rows to the wanted length, their left padding first, so that a short row keeps its tokens."""
    mask = arrays.get("attention_mask")
    if mask is None or mask.ndim != 2 or "attention_mask" not in wanted:
        return arrays
    length = min(wanted["attention_mask"].shape[1], mask.shape[1])
    columns = np.minimum(mask.argmax(axis=1), mask.shape[1] - length)[:, None] + np.arange(length)
    return {
        name: np.take_along_axis(array, columns, 1) if array.shape == mask.shape else array
        for name, array in arrays.items()
    }


def _padded_on_the_right(inputs: Arrays) -> Arrays:
    mask = inputs["attention_mask"]
    columns = (mask.argmax(axis=1)[:, None] + np.arange(mask.shape[1])) % mask.shape[1]
    by_token = (name for name, array in inputs.items() if array.shape[-2:] == mask.shape)
    return inputs | {name: inputs[name][..., np.arange(len(mask))[:, None], columns] for name in by_token}


def _resized(signature: Signature, spec: Input, array: Array, shape: tuple[int, ...]) -> Array:
    array = np.asarray(array[tuple(slice(size) for size in shape)], array.dtype)  # even a single string
    for index, (have, want) in enumerate(zip(array.shape, shape, strict=True)):
        widths = [(0, want - have if index == other else 0) for other in range(array.ndim)]
        axis = signature.axes.get(str(spec.shape[index]))
        if axis and axis.kind == "length" and spec.role in ("tokens", "mask", "segments"):
            array = np.pad(array, widths, constant_values=spec.vocabulary.pad if spec.vocabulary else 0)
        else:
            array = np.pad(array, widths, mode="wrap")
    return array


def decode_steps(signature: Signature, inputs: Mapping[str, Array]) -> tuple[int, ...]:
    """Decode the end of the text, but leave at least one real token of every row in the prompt."""
    if not signature.decoding or not signature.decoding.cached:
        return ()
    length = room = inputs[signature.decoding.tokens].shape[-1]
    if not signature.decoding.has_encoder and "attention_mask" in inputs:
        room -= int(inputs["attention_mask"].argmax(axis=-1).max())
    if signature.media and signature.media.is_in(inputs):  # clients give all images with the prompt
        places = np.nonzero(inputs[signature.decoding.tokens] == signature.media.placeholder)[-1]
        room = min(room, length - int(places.max(initial=0)))
    steps = DECODE_STEPS if room > sum(DECODE_STEPS) else (1,) * min(room - 1, 8)
    return (length - sum(steps), *steps)


def sample_case(signature: Signature, name: str, arrays: Arrays, seed: int) -> Case:
    """The case of the user's own arrays. They are completed, and never cut, padded or rounded."""
    media = _media_arrays(signature, name, arrays)
    arrays = {key: array for key, array in arrays.items() if key not in media}
    require_known(signature, name, arrays)
    arrays = {
        key: (_strings if signature.input(key).words else numbers)(f"{key} in {name}", array)
        for key, array in arrays.items()
    }
    if missing := [each for each in _needed(signature) if each not in arrays]:
        raise OnnxproofError(f"{name} lacks {missing[0]}, which the model needs. Add it.")
    sizes = axis_sizes(signature, name, {key: array.shape for key, array in arrays.items()})
    require_runnable_size(signature, name, sizes)
    for key, array in arrays.items():
        _check_values(name, signature.input(key), array)
    # With its own sizes fixed, fitting only adds what is missing.
    return fit_sample(signature.with_fixed(sizes), name, arrays | media, seed)


def _media_arrays(signature: Signature, name: str, arrays: Arrays) -> Arrays:
    """What a multimodal model's processor gives beside the text."""
    if not (signature.media and signature.media.is_in(arrays)):
        return {}
    if missing := [spec.name for spec in signature.media.inputs if spec.name not in arrays]:
        raise OnnxproofError(f"{name} lacks {missing[0]}, which the model needs for {signature.media.noun}. Add it.")
    text = {spec.name for spec in signature.inputs}
    return {key: numbers(f"{key} in {name}", array) for key, array in arrays.items() if key not in text}


def by_input_name(signature: Signature, sample: ArraySample) -> Arrays:
    """A sample's arrays by input. Unnamed ones stand for all inputs in order, or for those that cannot be filled in."""
    known = [spec.name for spec in signature.inputs]
    if not sample.positional or set(sample.arrays) <= set(known):
        return sample.arrays
    for names in (known, _needed(signature)):
        if len(names) == len(sample.arrays):
            return dict(zip(names, sample.arrays.values(), strict=True))
    raise OnnxproofError(
        f"{sample.source} has {len(sample.arrays)} unnamed arrays for the inputs {', '.join(known)}. "
        "Save them under the inputs' names, as .npz or .safetensors."
    )


def numbers(what: str, array: Array) -> Array:
    """The array in a native type that NumPy computes with. `what` names it in the error if it holds no numbers."""
    dtype = arithmetic_dtype(array.dtype)
    if dtype.kind not in "biuf" or not array.size:
        raise OnnxproofError(f"{what} holds no numbers. Give an array or a tensor, such as a processor returns.")
    return np.asarray(array, dtype.newbyteorder("="), order="C")


def _strings(what: str, array: Array) -> Array:
    if not (array.size and is_text(array)):
        raise OnnxproofError(f"{what} holds no strings, which the model takes. Save it as an array of them.")
    return as_text(array)


def _needed(signature: Signature) -> list[str]:
    return [spec.name for spec in signature.inputs if spec.role not in FILLED_ROLES and spec.name != DECODER_TOKENS]


def _check_values(name: str, spec: Input, array: Array) -> None:
    dtype = np.dtype(spec.dtype)
    if dtype.kind != "f" and array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.round(array))).all():
        raise OnnxproofError(f"{spec.name} in {name} has fractions, and the model takes {spec.dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if (np.isinf(converted) != np.isinf(array) if dtype.kind == "f" else converted != array).any():
        raise OnnxproofError(f"{spec.name} in {name} has values that do not fit {spec.dtype}, which the model takes.")
    if spec.role == "mask" and spec.high and not array.any():
        raise OnnxproofError(f"{spec.name} in {name} is all zeros, which leaves nothing to compare. Mark tokens by 1.")


def shapes_case(signature: Signature, shapes: Shapes, seed: int) -> Case:
    """The case that `--input-shapes` asks for."""
    sizes = axis_sizes(signature, _SHAPES_FLAG, shapes)
    resolved = resolve_sizes(signature, sizes)
    for name, size in sizes.items():
        axis = signature.axes[name]
        # An axis's minimum and step are only what was seen to work, so the original gets to decide on those.
        if not axis.dynamic and size != axis.size:
            raise OnnxproofError(f"{_SHAPES_FLAG} makes {name} {size}, and it is fixed at {axis.size}. Give that size.")
        if axis.maximum is not None and size > axis.maximum:
            raise OnnxproofError(f"{_SHAPES_FLAG} makes {name} {size}, and the model takes at most {axis.maximum}.")
        if resolved[name] != size:
            raise OnnxproofError(f"{_SHAPES_FLAG} makes {name} {size}, and it must be a multiple of {axis.per}.")
    require_runnable_size(signature, _SHAPES_FLAG, sizes)
    case = build_case(signature, Probe("input_shapes", sizes), seed)
    return replace(case, steps=decode_steps(signature, case.inputs))


def require_known(signature: Signature, source: str, names: Iterable[str]) -> None:
    known = [spec.name for spec in signature.inputs]
    for name in names:
        if name not in known:
            hint = "".join(f" Did you mean {each}?" for each in get_close_matches(str(name).lower(), known, 1, 0.4))
            raise OnnxproofError(
                f"{source} has {name}, which is not an input. The inputs are: {', '.join(known)}.{hint}"
            )


def axis_sizes(signature: Signature, source: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The size of each named axis, on which all the shapes must agree."""
    require_known(signature, source, shapes)
    sizes: dict[str, int] = {}
    for spec in (spec for spec in signature.inputs if spec.name in shapes):
        shape = shapes[spec.name]
        problem = f"{spec.name} in {source} has the shape {list(shape)}, and the model takes"
        wanted = f"[{', '.join(map(str, spec.shape))}]"
        if len(shape) != len(spec.shape):
            raise OnnxproofError(f"{problem} {len(spec.shape)} axes: {wanted}.")
        for axis, size in zip(spec.shape, shape, strict=True):
            if isinstance(axis, int) and axis != size:
                raise OnnxproofError(f"{problem} {wanted}.")
            if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                raise OnnxproofError(f"{problem} {wanted}, where its other inputs have a {axis} of {sizes[axis]}.")
    return sizes


class ValueRanges:
    """The ranges of a model's inputs. Cases are built from `signature`, and then go through `bound`."""

    def __init__(self, signature: Signature, ranges: Mapping[str, Range]) -> None:
        require_known(signature, _RANGE_FLAG, set(ranges) - {EVERY_INPUT})
        self.asked: dict[str, tuple[float, float]] = {}
        inputs = []
        for spec in signature.inputs:
            # Masks, segments and positions give a case its structure, so they are bounded only by name.
            is_bounded = spec.role not in FILLED_ROLES and _has_range(spec)
            if asked := ranges.get(spec.name, ranges.get(EVERY_INPUT) if is_bounded else None):
                low, high = self.asked[spec.name] = _ends(spec, asked)
                spec = replace(spec, low=low, high=high)
            inputs.append(spec)
        self.signature = replace(signature, inputs=tuple(inputs))

    @property
    def untested(self) -> list[Untested]:
        return [
            Untested(what=f"generated {name} outside [{low:g}, {high:g}]", why=f"{_RANGE_FLAG} was given")
            for name, (low, high) in self.asked.items()
        ]

    @property
    def beyond_generated(self) -> list[Untested]:
        """Real features may be a thousand times larger than those that are made up."""
        specs = [spec for spec in self.signature.inputs if holds_plain_numbers(spec) and spec.name not in self.asked]
        return [
            Untested(
                what=f"{spec.name} outside [{spec.low:.3g}, {spec.high:.3g}]",
                why=f"values were drawn from that range; {_RANGE_FLAG} '{spec.name}:[LOW,HIGH]' sets another",
            )
            for spec in specs
        ]

    def bound(self, case: Case) -> Case:
        bounded = {name: _within(case.inputs[name], *ends) for name, ends in self.asked.items()}
        return replace(case, inputs={**case.inputs, **bounded})

    def admit(self, case: Case) -> bool:
        return all(
            np.array_equal(_within(case.inputs[name], *ends), case.inputs[name]) for name, ends in self.asked.items()
        )


def holds_plain_numbers(spec: Input) -> bool:
    return spec.role in ("values", "pixels", "waveform") and spec.dtype.startswith(("float", "int", "uint"))


def _within(array: Array, low: float, high: float) -> Array:
    if is_container(array):  # an optional that is absent
        return array
    if array.dtype.kind == "f":
        return np.asarray(np.clip(array, low, high))
    # Wrapped around, since clipping would make nearly all ids the same.
    first, values = int(low), array.astype(np.int64)
    return np.asarray(first + (values - first) % (int(high) - first + 1), array.dtype)


def _has_range(spec: Input) -> bool:
    dtype = np.dtype(spec.dtype)
    return dtype.kind in "biuf" and not is_narrow(dtype)


def _ends(spec: Input, asked: Range) -> tuple[float, float]:
    if not _has_range(spec):
        raise OnnxproofError(
            f"{_RANGE_FLAG} cannot bound {spec.name}, of the type {spec.dtype}. Give it with --inputs."
        )
    least, most = _possible(spec)
    own = (least, most) if spec.role in ("tokens", "positions") else (spec.low, spec.high)
    low, high = (usual if given is None else given for usual, given in zip(own, asked, strict=True))
    shown = f"{_RANGE_FLAG} gives {spec.name} the range [{low:g}, {high:g}]"
    if np.dtype(spec.dtype).kind != "f":
        low, high = math.ceil(low), math.floor(high)
    if low > high:
        raise OnnxproofError(f"{shown}, which holds no {spec.dtype} value. Widen it.")
    if low < least or high > most:
        advice = "Narrow it, or name the input that it is for: name:[0,1]."
        raise OnnxproofError(f"{shown}, and it takes [{least:g}, {most:g}]. {advice}")
    if spec.role == "mask" and high < 1:
        raise OnnxproofError(f"{shown}, which leaves nothing to compare. Include 1.")
    return low, high


def _possible(spec: Input) -> tuple[float, float]:
    dtype = np.dtype(spec.dtype)
    if spec.vocabulary:
        return 0, spec.vocabulary.size - 1
    if spec.role in ("mask", "segments", "boxes") or dtype.kind == "b":
        return spec.low, spec.high
    if dtype.kind == "f":
        most = float(min(np.finfo(dtype).max, np.finfo(np.float32).max / 2))  # the range's width must be finite too
        return -most, most
    exact = 2**53  # ranges are read as floats
    return 0 if spec.role == "positions" else max(np.iinfo(dtype).min, -exact), min(np.iinfo(dtype).max, exact)
