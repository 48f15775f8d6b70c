"""A network's signature, found by running it: TensorFlow leaves axes open that a model does not leave free."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from math import prod

from onnxproof.cases.build import shape_of
from onnxproof.cases.input_search import InputSearch, furthest_accepted, with_axes
from onnxproof.cases.probes import one_row
from onnxproof.core.case import Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Axis, Input, Landmark, Output, Signature
from onnxproof.sources.tensorflow.inputs import declared_inputs, kind_of, with_id_ranges
from onnxproof.sources.tensorflow.network import TensorFlowModel

_LIKELY_SIZES = {"batch": (2, 1), "side": (64, 224, 32, 256, 299, 28, 512), "length": (16, 8, 3, 1, 64, 128, 16000)}
_MOST_GUESSES = 60
_LONGEST_TABLE_TRIED = 1024
_PIXELS_PER_POSITION = 256
_LARGEST_FLOAT = 3.4e38  # just short of what the maximum of nothing can be
# What an eager call costs before it computes anything, in the operations that would take as long.
_WORK_PER_CALL, _WORK_PER_WEIGHT_TENSOR = 1e8, 2e7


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
    kinds = {axis: _guessed_with(axis) for axis in open_axes if axis not in given}
    options = {
        kind: list(dict.fromkeys([*_LIKELY_SIZES.get(kind, ()), *(tables if kind != "batch" else ()), 1]))
        for kind in kinds.values()
    }
    ranks = sorted(product(*(range(len(sizes)) for sizes in options.values())), key=sum)
    for chosen in islice(ranks, _MOST_GUESSES):
        sizes = {kind: options[kind][rank] for kind, rank in zip(options, chosen, strict=True)}
        yield {axis: given.get(axis) or sizes[kinds[axis]] for axis in open_axes}


def _guessed_with(axis: str) -> str:
    return "features" if axis.endswith(("num_channels", "feature_size")) else kind_of(axis)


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
