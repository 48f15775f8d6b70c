"""A Keras model or a SavedModel as the original, run by TensorFlow on the CPU.

Its signature is found by running it: TensorFlow leaves axes open that a model does not leave free.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, product
from math import isclose, prod

import numpy as np
import tensorflow as tf

from onnxproof.cases.build import shape_of
from onnxproof.cases.input_search import InputSearch, furthest_accepted, last_accepted, with_axes
from onnxproof.cases.probes import one_row
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Axis, AxisKind, Input, Landmark, Output, Signature, Vocabulary
from onnxproof.sources.original import Description, Original
from onnxproof.sources.tensorflow.network import DeclaredInput, TensorFlowModel, TensorFunction, all_nodes, jittered
from onnxproof.sources.weights import Weight

_LIKELY_SIZES = {"batch": (2, 1), "side": (64, 224, 32, 256, 299, 28, 512), "length": (16, 8, 3, 1, 64, 128, 16000)}
_MOST_GUESSES = 60
_LONGEST_TABLE_TRIED = 1024
_PIXELS_PER_POSITION = 256
_LARGEST_FLOAT = 3.4e38  # just short of what the maximum of nothing can be
# What an eager call costs before it computes anything, in the operations that would take as long.
_WORK_PER_CALL, _WORK_PER_WEIGHT_TENSOR = 1e8, 2e7
BATCH, LENGTH = "batch_size", "sequence_length"
_SIDES = ("depth", "height", "width")
_CHANNELS = (1, 3, 4)
_LARGEST_ID = 1 << 24  # the last whole number that float32 tells from the next
_PIXEL_SCALES = (255, 127.5)


class TensorFlowOriginal(Original):
    """`flags` are sizes by flag, such as `sequence_length`."""

    def __init__(self, network: TensorFlowModel, checkpoint: Checkpoint, flags: Mapping[str, int]) -> None:
        self.network, self.source = network, checkpoint.source
        self._task, self._flags = checkpoint.task, flags
        self._unusable: OnnxproofError | None = None

    def describe(self) -> Description:
        return self._description

    @cached_property
    def _description(self) -> Description:
        try:
            signature = find_signature(self.network, self.results, self._task, self._flags, self.source)
        except OnnxproofError as error:  # trials take every error for a refusal of their sizes
            raise self._unusable or error from None
        declared = {port.name: port.shape for port in self.network.ports}
        pairs = (pair for spec in signature.inputs for pair in zip(spec.shape, declared[spec.name], strict=True))
        left_open = {str(axis): signature.axes[str(axis)] for axis, size in pairs if size is None}
        fixed = {name: axis.size for name, axis in left_open.items() if name not in signature.dynamic_axes}
        notes = [f"The original leaves {axis} open, but took no other size than {fixed[axis]}." for axis in fixed]
        return Description(signature, self.network.description, tuple(notes))

    def results(self, case: Case, call: TensorFunction | None = None) -> Arrays:
        with tf.device("/CPU:0"):
            tensors = [tf.constant(case.inputs[port.name], port.dtype) for port in self.network.ports]
            try:
                return {name: np.asarray(value) for name, value in (call or self.network.call)(tensors).items()}
            except OnnxproofError as error:
                self._unusable = error
                raise

    def run(self, case: Case) -> Iterator[Arrays]:
        yield self.results(case)

    def run_perturbed(self, case: Case, draw: int) -> Iterator[Arrays]:
        jitter = partial(jittered, epsilon=self.network.epsilon, generator=np.random.default_rng(draw))
        inputs = {name: jitter(array) for name, array in case.inputs.items()}
        with self.network.with_changed_weights(jitter) as call:
            results = self.results(replace(case, inputs=inputs), call)
        yield results

    def weights(self) -> list[Weight]:
        weights = []
        for index, variable in enumerate(self.network.weights):
            if (values := np.asarray(variable.numpy())).dtype == np.float32:
                key = getattr(variable, "path", None) or getattr(variable, "name", f"constant {index}")
                # ONNX has a kernel's channels first.
                weights.append(Weight(key, np.moveaxis(values, (-1, -2), (0, 1)).copy() if values.ndim > 2 else values))
        return weights

    def token_tables(self) -> Mapping[str, Array]:
        sizes = {spec.vocabulary.size for spec in self.describe().signature.inputs if spec.vocabulary}
        tables = [each for each in self.network.weights if len(each.shape) == 2 and each.shape[0] in sizes]
        return {f"table {index}": table.numpy() for index, table in enumerate(tables)}


def find_signature(
    network: TensorFlowModel, run: Callable[[Case], Arrays], task: str | None, flags: Mapping[str, int], source: str
) -> Signature:
    search = InputSearch(Signature(task, declared_inputs(network), ()), run)
    open_axes = list(dict.fromkeys(a for spec in search.template.inputs for a in spec.shape if isinstance(a, str)))
    tables = sorted({int(each.shape[-2]) for each in network.weights if len(each.shape) in (2, 3)})
    guesses = list(_guesses(open_axes, flags, tables))
    finite = InputSearch(search.template, partial(_finite_results, run))
    usual = next(chain(filter(finite.accepts, guesses), filter(search.accepts, guesses)), None)
    if usual is None:
        raise OnnxproofError(
            f"{source} accepts none of the inputs that were tried ({search.complaint.rstrip('.')}). "
            "Give sizes that it takes with --sequence_length, --height, --width, --num_channels or --feature_size."
        )
    search.template = replace(search.template, inputs=tuple(with_id_ranges(search, usual, tables)))
    signature = _with_named_token_axes(with_axes(search, usual, open_axes, kind_of))
    signature = replace(signature, outputs=tuple(map(Output, search.result(usual) or {})))
    if finite.accepts(usual):
        signature = _with_shortest(signature, InputSearch(signature, partial(_finite_results, run)))
    return _with_work(_with_longest(signature, search, tables), network)


def output_axes(signature: Signature, run: Callable[[Case], Arrays]) -> dict[str, tuple[int | str, ...]]:
    """Each output's shape: a size that never changed, the input axis that it follows, or a name of its own."""
    search, usual = InputSearch(signature, run), signature.usual_sizes
    tried = [usual]
    for name, axis in signature.dynamic_axes.items():
        steps = (1, -1, 2, 7) if axis.kind != "batch" else (1, 3)
        tried += [usual | {name: axis.nearest(axis.size + step * axis.multiple)} for step in steps]
    seen = [(sizes, results) for sizes in tried if (results := search.result(sizes))]

    def axis_of(output: str, index: int) -> int | str:
        found = [results[output].shape[index] for _, results in seen]
        followed = (name for name in signature.dynamic_axes if found == [sizes[name] for sizes, _ in seen])
        return found[0] if len(set(found)) == 1 else next(followed, f"{output}_axis_{index}")

    return {name: tuple(axis_of(name, index) for index in range(array.ndim)) for name, array in seen[0][1].items()}


def _guesses(open_axes: Sequence[str], flags: Mapping[str, int], tables: Sequence[int]) -> Iterator[dict[str, int]]:
    """Sizes to try, the likeliest first. Axes of one kind get one size, since they often must be equal."""
    given = {axis: size for axis in open_axes for flag, size in flags.items() if axis.endswith(flag)}
    features = ("num_channels", "feature_size")
    kinds = {axis: "features" if axis.endswith(features) else kind_of(axis) for axis in open_axes if axis not in given}
    options = {
        kind: list(dict.fromkeys([*_LIKELY_SIZES.get(kind, ()), *(tables if kind != "batch" else ()), 1]))
        for kind in kinds.values()
    }
    ranks = sorted(product(*(range(len(sizes)) for sizes in options.values())), key=sum)
    for chosen in islice(ranks, _MOST_GUESSES):
        sizes = {kind: options[kind][rank] for kind, rank in zip(options, chosen, strict=True)}
        yield {axis: given.get(axis) or sizes[kinds[axis]] for axis in open_axes}


def _with_named_token_axes(signature: Signature) -> Signature:
    """Names the fixed axes of tokens and masks too, since rows are generated and padded by the names of axes."""
    axes = dict(signature.axes)

    def named(spec: Input) -> Input:
        shape = [size if isinstance(size, str) else f"axis {index} of {size}" for index, size in enumerate(spec.shape)]
        for name, size in zip(shape, spec.shape, strict=True):
            if isinstance(size, int):
                axes[name] = Axis("length", size, dynamic=False)
        return replace(spec, shape=tuple(shape))

    inputs = [named(spec) if spec.role in ("tokens", "mask", "segments") else spec for spec in signature.inputs]
    return replace(signature, inputs=tuple(inputs), axes=axes)


def _finite_results(run: Callable[[Case], Arrays], case: Case) -> Arrays:
    """The results, unless one is empty or not finite: that is how a convolution answers too small an input."""
    results = run(case)
    if not all(array.size and (abs(array.astype(float)) < _LARGEST_FLOAT).all() for array in results.values()):
        raise ValueError("an output is empty or not finite")
    return results


def _with_shortest(signature: Signature, finite: InputSearch) -> Signature:
    shortest = {
        name: replace(axis, minimum=max(axis.minimum, finite.minimum(signature.usual_sizes, [name], axis.multiple)))
        for name, axis in signature.dynamic_axes.items()
        if axis.kind != "batch"
    }
    return replace(signature, axes={**signature.axes, **shortest})


def _with_longest(signature: Signature, search: InputSearch, tables: Sequence[int]) -> Signature:
    """The signature with a maximum for each length that a table of positions ends."""
    axes = dict(signature.axes)
    beyond = max((size for size in tables if size <= _LONGEST_TABLE_TRIED), default=0) + 1

    def accepts(name: str, size: int) -> bool:
        return search.result(signature.usual_sizes | one_row(signature) | {name: size}, signature.inputs) is not None

    for name, axis in signature.dynamic_axes.items():
        goal = axis.nearest(beyond)
        if axis.kind == "length" and goal > axis.size:
            longest = furthest_accepted(partial(accepts, name), axis.size, goal, axis.multiple)
            if longest < goal:
                landmark = Landmark(longest, "limit", "a table in the model")
                axes[name] = replace(axis, maximum=longest, landmarks=(landmark,))
    return replace(signature, axes=axes)


def _with_work(signature: Signature, network: TensorFlowModel) -> Signature:
    """The signature with its work, given that each weight is used about once for every position of the input."""

    def positions(spec: Input) -> float:
        shape = shape_of(spec, signature.usual_sizes)
        if spec.role in ("tokens", "mask", "segments"):
            return prod(shape)
        return prod(shape) / (min(shape[1:], default=1) or 1) / (_PIXELS_PER_POSITION if len(shape) > 3 else 1)

    weights = sum(prod(map(int, each.shape)) for each in network.weights)
    work = 2 * max(weights, 1) * max([1, *map(positions, signature.inputs)])
    steps = [axis.size for axis in signature.axes.values() if axis.kind == "length"]
    work += _WORK_PER_CALL * network.eager_loops * max(steps, default=1)
    return replace(signature, work=work, call_work=_WORK_PER_CALL + _WORK_PER_WEIGHT_TENSOR * len(network.weights))


def declared_inputs(network: TensorFlowModel) -> tuple[Input, ...]:
    """The inputs, with names for open axes. Only the first axis of each meaning goes without its input's name."""
    takes_bytes = any(map(_is_image, network.ports)) and _rescales_pixels(network)
    inputs: list[Input] = []
    taken: set[str] = set()
    for port in network.ports:
        shape: list[int | str] = []
        for size, meaning in zip(port.shape, _meanings(port), strict=True):
            shared = meaning not in taken or (meaning == BATCH and network.has_one_batch_axis)
            name = meaning if shared else f"{port.name}_{meaning}"
            shape.append(name if size is None else size)
        taken.update(map(str, shape))
        kind = np.dtype(port.dtype).kind
        # Ranges that nearly every model accepts; trials widen those that do not start at 0.
        spec = Input(port.name, port.dtype, "values", tuple(shape), *{"f": (0.1, 1.0), "b": (0, 1)}.get(kind, (1, 1)))
        if _is_image(port):
            spec = replace(spec, role="pixels")
            spec = replace(spec, low=0, high=255) if takes_bytes or port.dtype == "uint8" else spec
        elif port.name.endswith("mask"):
            spec = replace(spec, role="mask", low=0, high=1) if len(shape) == 2 else spec
        inputs.append(spec)
    return tuple(inputs)


def kind_of(axis: str, inputs: Sequence[Input] = ()) -> AxisKind:
    if axis.endswith(BATCH):
        return "batch"
    return "side" if axis.endswith(_SIDES) else "length"


def with_id_ranges(search: InputSearch, sizes: Mapping[str, int], table_sizes: Sequence[int]) -> Iterator[Input]:
    """The inputs, with the range of those that pick from a table, whatever their type: Keras ids are often floats."""
    for spec in search.template.inputs:
        has_ids = spec.role == "values" and spec.dtype != "bool"
        count = _id_count(search, sizes, spec, table_sizes) if has_ids else None
        if count is None:
            yield spec
        elif len(spec.shape) == 2 and spec.name.endswith(("type_ids", "segment_ids")):
            yield replace(spec, role="segments", low=0, high=count - 1)
        elif len(spec.shape) > 1:
            yield replace(spec, role="tokens", vocabulary=Vocabulary(count))
        else:
            yield replace(spec, low=0, high=count - 1)


def _id_count(search: InputSearch, sizes: Mapping[str, int], spec: Input, table_sizes: Sequence[int]) -> int | None:
    def accepts(value: int) -> bool:
        inputs = [replace(each, low=value, high=value) if each is spec else each for each in search.template.inputs]
        return search.result(sizes, inputs) is not None

    def split(accepted: int, refused: int) -> int:
        likely = [value for size in table_sizes for value in (size - 1, size) if accepted < value < refused]
        return likely[len(likely) // 2] if likely else (accepted + refused) // 2

    limits = np.finfo(spec.dtype) if np.dtype(spec.dtype).kind == "f" else np.iinfo(spec.dtype)
    largest = min(int(limits.max), _LARGEST_ID)
    return None if accepts(largest) else last_accepted(accepts, 0, largest, split) + 1


def _is_image(port: DeclaredInput) -> bool:
    has_channels = len(port.shape) == 4 and (port.shape[3] in _CHANNELS or port.shape[1] in _CHANNELS)
    return has_channels and port.dtype.startswith(("float", "uint8"))


def _meanings(port: DeclaredInput) -> list[str]:
    rank = len(port.shape)
    if rank == 4 and port.shape[1] in _CHANNELS and port.shape[3] not in _CHANNELS:
        return [BATCH, "num_channels", "height", "width"]
    if rank in (4, 5):
        return [BATCH, *_SIDES[5 - rank :], "num_channels"]
    return [BATCH, LENGTH, "feature_size", *(f"axis_{index}" for index in range(3, rank))][:rank]


def _rescales_pixels(network: TensorFlowModel) -> bool:
    """Whether the model divides by 255 or by half of it, and so takes images as they are stored."""
    nodes = all_nodes(network.traced().graph.as_graph_def())
    divisors = {node.input[1].partition(":")[0] for node in nodes if node.op == "RealDiv"}
    for node in (node for node in nodes if node.op == "Const"):
        tensor = node.attr["value"].tensor
        if not tensor.tensor_shape.dim and tf.as_dtype(tensor.dtype).is_floating:
            value = float(tf.make_ndarray(tensor))
            for scale in _PIXEL_SCALES:
                if isclose(value, scale if node.name in divisors else 1 / scale, rel_tol=1e-3):
                    return True
    return False
