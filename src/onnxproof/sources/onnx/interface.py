"""What a set of graphs takes and gives: its inputs' roles, and the sizes, limits and work of its open dimensions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from math import prod

import numpy as np

from onnxproof.cases.build import require_runnable_size, shape_of
from onnxproof.cases.input_search import InputSearch
from onnxproof.cases.probes import one_row
from onnxproof.core import graph_names as names
from onnxproof.core.signature import Axis, AxisKind, Decoding, Input, Landmark, Output, Signature
from onnxproof.graphs.fused_attention import attends_to_left_padding
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import cache_name, usual_name
from onnxproof.graphs.program import FILLED_IN, Port
from onnxproof.sources.onnx.usage import SideFiles, Usage

_BESIDE_THE_TOKENS = ("attention_mask", "token_type_ids", "position_ids")
_MOST_GUESSES = 150
_USUAL = {
    "batch": [2, 1],
    "channels": [3, 1, 4],
    "side": [64, 224, 32, 256, 384, 28, 512, 8],
    "samples": [16000],
    "length": [16, 8, 4, 1, 64, 80, 128, 3000, 16000],
}
_FLAGS = {
    "batch": ("batch_size",),
    "channels": ("num_channels",),
    "side": ("height", "width"),
    "samples": ("audio_sequence_length",),
    "length": ("sequence_length", "feature_size", "nb_max_frames"),
}
_MOST_TRIAL_WORK = 60e9
_MOST_TRIAL_BYTES = 1 << 28
_LARGEST_OFFSET = 2  # RoBERTa and BART leave the first rows of their position tables unused
_WINDOW_FIELDS = (
    "sliding_window",
    "window_size",
    "local_attention",
    "relative_attention_max_distance",
    "attention_window",
    "attention_chunk_size",
)
_SWITCH_FIELD = "original_max_position_embeddings"
_LIMIT_FIELDS = ("max_position_embeddings", "n_positions", "max_target_positions")
_PIXELS_PER_POSITION = 256  # a patch of 16 by 16, and about what the strides of a convolutional network come to
_SAMPLES_PER_POSITION = 320
_WORK_PER_CALL = 2e7  # handing a case from process to process, in the operations that would take as long
_WORK_PER_NODE = 1e5
_WORK_PER_WEIGHT_READ = 16
_SOFTMAX_WORK_PER_SCORE = 300
_WEIGHTS_PER_LAYER_IN_WIDTHS_SQUARED = 12
_USUAL_HEAD_WIDTH = 64
_LARGEST_FRAME_SIZE = 16


def declared_signature(
    first: Usage, encoder: Usage | None, task: str | None, side: SideFiles, given: Mapping[str, Sequence[int]]
) -> Signature:
    """Its axes say only which dimensions are open, and the sizes of the others."""
    outputs = [Output(port.name) for port in first.graph.outputs]
    decoding = None
    if encoder:
        inputs, fixed = read_inputs(encoder.graph.inputs, encoder, side, given)
        own, own_fixed = _step_inputs(first, side)
        rows = inputs[0].shape[0] if isinstance(inputs[0].shape[0], str) else own[0].shape[0]
        inputs.append(replace(own[0], name=names.DECODER_TOKENS, shape=(rows, "decoder_sequence_length")))
        fixed |= {str(rows): size for axis, size in own_fixed.items() if axis == own[0].shape[0]}
        outputs = [Output("logits"), Output(names.ENCODER_RESULT, optional=True)]
        decoding = Decoding(names.DECODER_TOKENS, cached=True, has_encoder=True)
    elif _is_decoder(first.graph, task):
        inputs, fixed = _step_inputs(first, side)
        outputs = [Output(usual_name(each.name)) for each in outputs if not cache_name(each.name, names.PRESENT)]
        pads_left = not attends_to_left_padding(first.graph)
        decoding = Decoding("input_ids", cached=True, has_encoder=False, takes_left_padding=pads_left)
    else:
        inputs, fixed = read_inputs(first.graph.inputs, first, side, given)
    named = (axis for spec in inputs for axis in spec.shape if isinstance(axis, str))
    axes = {axis: Axis("length", fixed[axis], dynamic=False) if axis in fixed else Axis("length", 1) for axis in named}
    return Signature(task, tuple(inputs), tuple(outputs), axes, decoding)


def _is_decoder(graph: GraphFile, task: str | None) -> bool:
    cache = [entry for port in graph.inputs if (entry := cache_name(port.name, names.PAST))]
    others = {usual_name(port.name) for port in graph.inputs if not cache_name(port.name, names.PAST)}
    logits = next((port for port in graph.outputs if usual_name(port.name) == "logits"), None)
    if logits is None or others - set(FILLED_IN) != {"input_ids"} or any(".encoder." in entry for entry in cache):
        return False
    gives_cache = any(cache_name(port.name, names.PRESENT) for port in graph.outputs)
    return bool(cache) or gives_cache or (task == "text-generation" and len(logits.shape or ()) == 3)


def _step_inputs(usage: Usage, side: SideFiles) -> tuple[list[Input], dict[str, int]]:
    """The tokens first. They stand for the whole sequence, of which a step gets a part."""
    ports = {usual_name(port.name): port for port in usage.graph.inputs}
    tokens = ports.get("input_ids") or ports[names.DECODER_TOKENS]
    if tokens.shape and tokens.shape[-1] == 1:
        tokens = replace(tokens, shape=(*tokens.shape[:-1], None))
    beside = [replace(ports[name], shape=tokens.shape) for name in ("attention_mask", "position_ids") if name in ports]
    inputs, fixed = read_inputs([tokens, *beside], usage, side, {}, framed=False)
    return [replace(spec, name=usual_name(spec.name)) for spec in inputs], fixed


def read_inputs(
    ports: Sequence[Port], usage: Usage, side: SideFiles, given: Mapping[str, Sequence[int]], *, framed: bool = True
) -> tuple[list[Input], dict[str, int]]:
    """The inputs, and the axes that the graph fixes. Plain values get the range that the fewest graphs refuse."""
    inputs = [_input(port, _shape(port, given), usage, side, framed) for port in ports]
    fixed: dict[str, int] = {}

    def named(spec: Input) -> Input:
        """The input with its fixed axes named too, since rows of tokens are built by the names of their axes."""
        shape = tuple(size if isinstance(size, str) else f"{spec.name}[{at}]" for at, size in enumerate(spec.shape))
        fixed.update({name: size for name, size in zip(shape, spec.shape, strict=True) if isinstance(size, int)})
        return replace(spec, shape=shape)

    tokens = {spec.name: spec for spec in inputs if spec.role == "tokens"}
    # Beside a KV cache or a second sequence, a mask may be longer than the tokens.
    alone = sum(len(port.shape or ()) > 1 for port in ports if port.name not in _BESIDE_THE_TOKENS) <= 1
    result = []
    for spec in inputs:
        own_name = names.DECODER_TOKENS if spec.name.startswith("decoder_") else "input_ids"
        own = tokens.get(own_name) or next(iter(tokens.values()), spec)
        same_layout = own.role == "tokens" and _sizes(spec) == _sizes(own)
        if spec.role == "tokens":
            spec = named(spec)
        elif spec.role in ("mask", "segments", "positions") and same_layout and alone:
            spec = replace(spec, shape=named(own).shape)
        result.append(spec)
    return result, fixed


def _sizes(spec: Input) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in spec.shape]


def _shape(port: Port, given: Mapping[str, Sequence[int]]) -> tuple[int | str, ...]:
    declared = (None,) * len(given.get(port.name, (0, 0))) if port.shape is None else port.shape
    return tuple(f"{port.name}[{at}]" if size is None or size == "?" else size for at, size in enumerate(declared))


def _input(port: Port, shape: tuple[int | str, ...], usage: Usage, side: SideFiles, framed: bool) -> Input:
    name, kind = port.name, np.dtype(port.dtype).kind
    if kind == "O":
        return Input(name, port.dtype, "values", shape, words=tuple(usage.words_for(name)))
    if kind not in "biuf":
        return Input(name, port.dtype, "values", shape)
    plain = Input(name, port.dtype, "values", shape, *{"f": (0.1, 1.0), "b": (0, 1)}.get(kind, (1, 1)))
    rows = min((count for _, count in usage.tables_indexed_by(name)), default=0) if kind != "b" else 0
    if name.endswith("input_ids"):
        rows = rows or next(iter(side.numbers("vocab_size")), 0)
    if len(shape) > 1 and kind in "iu" and name.endswith("position_ids"):
        return replace(plain, role="positions")
    if len(shape) > 1 and rows and name.endswith(("token_type_ids", "segment_ids")):
        return replace(plain, role="segments", low=0, high=rows - 1)
    if rows:
        size = min(rows, np.iinfo(port.dtype).max + 1) if kind != "f" else rows
        if len(shape) < 2:
            return replace(plain, low=0, high=size - 1)
        vocabulary = side.vocabulary(size, framed=framed and name != names.DECODER_TOKENS)
        return replace(plain, role="tokens", vocabulary=vocabulary)
    if kind == "i" and usage.is_frame_size(name):
        return replace(plain, high=_LARGEST_FRAME_SIZE)
    by_name = name.endswith(("attention_mask", "input_mask"))
    if len(shape) in (2, 3) and (by_name or (kind != "f" and len(shape) == 2 and usage.is_attention_mask(name))):
        return replace(plain, role="mask", low=0)
    if name == "input_values":
        return replace(plain, role="waveform")
    return replace(plain, role="pixels") if name == "pixel_values" else plain


def _meaning(spec: Input, index: int) -> str:
    name, rank = str(spec.shape[index]).lower(), len(spec.shape)
    if "batch" in name or (index < rank - 1 and (index == 0 or spec.role == "tokens")):
        return "batch"
    if rank > 3 and spec.role in ("pixels", "values"):
        declares_channels = any(isinstance(size, int) for size in spec.shape[1:]) or "channel" in str(spec.shape[-1])
        return "channels" if "channel" in name or (index == 1 and not declares_channels) else "side"
    return "samples" if spec.role == "waveform" else "length"


def kind_of(axis: str, inputs: Sequence[Input]) -> AxisKind:
    """What an axis is, by its name and its places in the inputs."""
    meanings = {_meaning(spec, index) for spec in inputs for index, name in enumerate(spec.shape) if name == axis}
    return "side" if "side" in meanings else "batch" if "batch" in meanings else "length"


def guesses(
    inputs: Sequence[Input], open_axes: Sequence[str], usage: Usage, side: SideFiles, flags: Mapping[str, int]
) -> Iterator[dict[str, int]]:
    """Sizes for the open axes, the likeliest first. Those in like places get one size, as they often must be equal."""
    least = {axis: Axis("length", 1) for spec in inputs for axis in spec.shape if isinstance(axis, str)}
    places: dict[str, tuple[str, int]] = {}
    options: dict[tuple[str, int], list[int]] = {}
    for spec in inputs:
        for index, axis in enumerate(spec.shape):
            if isinstance(axis, str) and axis in open_axes and axis not in places:
                meaning = _meaning(spec, index)
                places[axis] = meaning, index - len(spec.shape) if meaning == "length" else 0
                flagged = [flags[flag] for flag in _FLAGS[meaning] if flag in flags]
                least[axis] = Axis("length", next(iter(flagged), 1))
                sizes = options.setdefault(places[axis], flagged)
                sizes += _likely_sizes(meaning, usage.sizes_near(spec.name) if spec.role != "tokens" else [], side)
    require_runnable_size(Signature(None, tuple(inputs), (), least))
    lists = [list(dict.fromkeys(sizes)) for sizes in options.values()]
    combinations = (each for total in range(sum(map(len, lists)) + 1) for each in _ranked(lists, total))
    for chosen in islice(combinations, _MOST_GUESSES):
        by_place = dict(zip(options, chosen, strict=True))
        yield {axis: by_place[place] for axis, place in places.items()}
    for size in (16, 2, 1):
        yield dict.fromkeys(open_axes, size)


def _likely_sizes(meaning: str, near: list[int], side: SideFiles) -> list[int]:
    frames = [2 * size for size in side.numbers("max_source_positions")]
    known = {
        "channels": [*side.numbers("num_channels"), *near],
        "side": side.numbers("image_size"),
        "length": [*side.numbers("num_mel_bins"), *frames, *near],
    }.get(meaning, [])
    return [_USUAL[meaning][0], *filter(None, known), *_USUAL[meaning][1:]]


def _ranked(lists: Sequence[Sequence[int]], total: int) -> Iterator[tuple[int, ...]]:
    """One size from each list, such that their ranks add up to `total`."""
    if not lists:
        yield from [()] if total == 0 else []
        return
    for rank, size in enumerate(lists[0][: total + 1]):
        yield from ((size, *rest) for rest in _ranked(lists[1:], total - rank))


def with_limits(signature: Signature, trials: InputSearch, tables: Iterable[int], side: SideFiles) -> Signature:
    """Add each length's maximum and landmarks. A table or config field is a maximum only if the graph refuses more."""
    bounds = dict.fromkeys(tables, "a table in the graph")
    bounds |= {size: field for field in _LIMIT_FIELDS for size in side.numbers(field)}
    windows = [Landmark(size, "window", field) for field in _WINDOW_FIELDS for size in side.numbers(field) if size > 1]
    windows += [Landmark(size, "rotary", _SWITCH_FIELD) for size in side.numbers(_SWITCH_FIELD) if size > 1]
    axes = dict(signature.axes)
    for name, axis in signature.dynamic_axes.items():
        if axis.kind != "length":
            continue
        landmarks = windows if any(spec.vocabulary and name in spec.shape for spec in signature.inputs) else []
        maximum = None
        for size in sorted(size for size in bounds if size >= axis.size):
            sizes = one_row(signature) | {name: size + 1}
            too_long = signature.estimate_attention_bytes(sizes) > _MOST_TRIAL_BYTES
            if too_long or signature.estimate_work(sizes) > _MOST_TRIAL_WORK:
                unused = _LARGEST_OFFSET if size % 8 == _LARGEST_OFFSET else 0  # as in 514 or 1026
                landmarks = [*landmarks, Landmark(size - unused, "limit", bounds[size])]
            elif maximum := _longest(signature, trials, name, size):
                landmarks = [*landmarks, Landmark(maximum, "limit", bounds[size])]
                break
            elif bounds[size] in _LIMIT_FIELDS:
                landmarks = [*landmarks, Landmark(size, "rotary", bounds[size])]
        axes[name] = replace(axis, maximum=maximum, landmarks=tuple(landmarks))
    return replace(signature, axes=axes)


def _longest(signature: Signature, trials: InputSearch, name: str, bound: int) -> int | None:
    def accepts(size: int) -> bool:
        return trials.result(signature.usual_sizes | one_row(signature) | {name: size}, signature.inputs) is not None

    if accepts(bound + signature.axes[name].multiple):
        return None
    return next((size for size in range(bound, bound - _LARGEST_OFFSET - 1, -1) if accepts(size)), None)


def with_work(signature: Signature, usages: Sequence[Usage], side: SideFiles) -> Signature:
    """Add the estimated operations of a run: each weight is used once for every position of the input."""
    weights = sum(usage.multiplied_weights() for usage in usages)
    nodes = [node for usage in usages for node in usage.nodes]
    positions = max((_positions(spec, signature.usual_sizes) for spec in signature.inputs), default=1)
    layers = sum(node.op_type == "Softmax" or "Attention" in node.op_type for node in nodes)
    width = (weights / _WEIGHTS_PER_LAYER_IN_WIDTHS_SQUARED / max(layers, 1)) ** 0.5
    heads = next(iter(side.numbers("num_attention_heads", "n_heads", "n_head")), 0) or width // _USUAL_HEAD_WIDTH + 1
    axes = dict(signature.axes)
    lengths = {str(spec.shape[-1]) for spec in signature.inputs if spec.role == "tokens"}
    pair_work, pair_bytes = layers * (4 * width + _SOFTMAX_WORK_PER_SCORE * heads), 4 * int(heads) * bool(layers)
    count, shared_heads = len(lengths), next(iter(side.numbers("num_key_value_heads")), heads)
    cache_bytes = int(2 * 4 * layers * width * shared_heads / heads)
    for name in lengths:
        axes[name] = replace(axes[name], work_share=1 / count, pair_work=pair_work / count, pair_bytes=pair_bytes)
        axes[name] = replace(axes[name], cache_bytes=cache_bytes)
    call_work = _WORK_PER_CALL + _WORK_PER_NODE * len(nodes) + _WORK_PER_WEIGHT_READ * weights
    return replace(signature, axes=axes, work=(2 * weights + len(nodes)) * positions, call_work=call_work)


def _positions(spec: Input, sizes: Mapping[str, int]) -> float:
    shape = shape_of(spec, sizes)
    if spec.role in ("tokens", "mask", "segments", "positions"):
        return prod(shape)
    if spec.role == "waveform":
        return prod(shape) / _SAMPLES_PER_POSITION
    features = min(shape[1:], default=1) or 1
    return max(prod(shape) / features / (_PIXELS_PER_POSITION if len(shape) > 3 else 1), 1)
