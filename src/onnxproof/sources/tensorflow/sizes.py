"""A network's signature, found by running it: TensorFlow leaves axes open that a model does not leave free."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from math import prod

from onnxproof.cases.build import shape_of
from onnxproof.cases.probes import one_row
from onnxproof.cases.trials import Trials, with_axes
from onnxproof.core.case import Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Axis, Input, Landmark, Output, Signature
from onnxproof.sources.tensorflow.inputs import declared_inputs, kind_of, with_id_ranges
from onnxproof.sources.tensorflow.network import Network

_LIKELY_SIZES = {"batch": (2, 1), "side": (64, 224, 32, 256, 299, 28, 512), "length": (16, 8, 3, 1, 64, 128, 16000)}
_MOST_GUESSES = 60
_LONGEST_TABLE_TRIED = 1024
_PIXELS_PER_POSITION = 256
_LARGEST_FLOAT = 3.4e38  # just short of what the maximum of nothing can be
# What an eager call costs before it computes anything, in the operations that would take as long.
_WORK_PER_CALL, _WORK_PER_WEIGHT_TENSOR = 1e8, 2e7


def find_signature(
    network: Network, run: Callable[[Case], Arrays], task: str | None, flags: Mapping[str, int], source: str
) -> Signature:
    trials = Trials(Signature(task, declared_inputs(network), ()), run)
    open_axes = list(dict.fromkeys(a for spec in trials.template.inputs for a in spec.shape if isinstance(a, str)))
    tables = sorted({int(each.shape[-2]) for each in network.weights if len(each.shape) in (2, 3)})
    guesses = list(_guesses(open_axes, flags, tables))
    sound = Trials(trials.template, partial(_sound_results, run))
    usual = next(chain(filter(sound.accepts, guesses), filter(trials.accepts, guesses)), None)
    if usual is None:
        raise OnnxproofError(
            f"{source} accepts none of the inputs that were tried ({trials.complaint.rstrip('.')}). "
            "Give sizes that it takes with --sequence_length, --height, --width, --num_channels or --feature_size."
        )
    trials.template = replace(trials.template, inputs=tuple(with_id_ranges(trials, usual, tables)))
    signature = _with_named_token_axes(with_axes(trials, usual, open_axes, kind_of))
    signature = replace(signature, outputs=tuple(map(Output, trials.result(usual) or {})))
    if sound.accepts(usual):
        signature = _with_shortest(signature, Trials(signature, partial(_sound_results, run)))
    return _with_work(_with_longest(signature, trials, tables), network)


def output_axes(signature: Signature, run: Callable[[Case], Arrays]) -> dict[str, tuple[int | str, ...]]:
    """Each output's shape: a size that never changed, the input axis that it follows, or a name of its own."""
    trials, usual = Trials(signature, run), signature.usual_sizes
    tried = [usual]
    for name, axis in signature.dynamic_axes.items():
        steps = (1, -1, 2, 7) if axis.kind != "batch" else (1, 3)
        tried += [usual | {name: axis.nearest(axis.size + step * axis.multiple)} for step in steps]
    seen = [(sizes, results) for sizes in tried if (results := trials.result(sizes))]

    def axis_of(output: str, index: int) -> int | str:
        found = [results[output].shape[index] for _, results in seen]
        followed = (name for name in signature.dynamic_axes if found == [sizes[name] for sizes, _ in seen])
        return found[0] if len(set(found)) == 1 else next(followed, f"{output}_axis_{index}")

    return {name: tuple(axis_of(name, index) for index in range(array.ndim)) for name, array in seen[0][1].items()}


def _guesses(open_axes: Sequence[str], flags: Mapping[str, int], tables: Sequence[int]) -> Iterator[dict[str, int]]:
    """Axes of one kind get one size, since they often must be equal. A flag's size is not up for guessing."""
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
    """Rows of tokens are made by the names of their axes, fixed ones too, and padded by a mask of the same axes."""
    axes = dict(signature.axes)

    def named(spec: Input) -> Input:
        shape = [size if isinstance(size, str) else f"axis {index} of {size}" for index, size in enumerate(spec.shape)]
        for name, size in zip(shape, spec.shape, strict=True):
            if isinstance(size, int):
                axes[name] = Axis("length", size, dynamic=False)
        return replace(spec, shape=tuple(shape))

    inputs = [named(spec) if spec.role in ("tokens", "mask", "segments") else spec for spec in signature.inputs]
    return replace(signature, inputs=tuple(inputs), axes=axes)


def _sound_results(run: Callable[[Case], Arrays], case: Case) -> Arrays:
    """A convolution on too small an input gives an empty tensor, not an error, and pooling turns that into NaN."""
    results = run(case)
    if not all(array.size and (abs(array.astype(float)) < _LARGEST_FLOAT).all() for array in results.values()):
        raise ValueError("an output is empty or not finite")
    return results


def _with_shortest(signature: Signature, sound: Trials) -> Signature:
    shortest = {
        name: replace(axis, minimum=max(axis.minimum, sound.minimum(signature.usual_sizes, [name], axis.multiple)))
        for name, axis in signature.dynamic_axes.items()
        if axis.kind != "batch"
    }
    return replace(signature, axes={**signature.axes, **shortest})


def _with_longest(signature: Signature, trials: Trials, tables: Sequence[int]) -> Signature:
    """A table of positions ends a length, which shows as a refusal of anything longer."""
    axes = dict(signature.axes)
    beyond = max((size for size in tables if size <= _LONGEST_TABLE_TRIED), default=0) + 1
    for name, axis in signature.dynamic_axes.items():

        def accepts(steps: int, name: str = name) -> bool:
            sizes = signature.usual_sizes | one_row(signature) | {name: steps * axes[name].multiple}
            return trials.result(sizes, signature.inputs) is not None

        accepted, refused = axis.size // axis.multiple, axis.nearest(beyond) // axis.multiple
        if axis.kind != "length" or refused <= accepted or accepts(refused):
            continue
        while refused - accepted > 1:
            middle = (accepted + refused) // 2
            accepted, refused = (middle, refused) if accepts(middle) else (accepted, middle)
        longest = accepted * axis.multiple
        axes[name] = replace(axis, maximum=longest, landmarks=(Landmark(longest, "limit", "a table in the model"),))
    return replace(signature, axes=axes)


def _with_work(signature: Signature, network: Network) -> Signature:
    """Each weight is used about once for every position of the input."""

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
