"""The probes: descriptions of cases, each aimed at one way in which exports break."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

from onnxproof.core.signature import Axis, Input, Landmark, Signature

Padding = Literal["none", "left", "right"]
Content = Literal["random", "extremes"]

DECODE_STEPS = (1,) * 8 + (3,)
USUAL = "usual_shape"
REPEAT = "same_input_again"
_PROMPT = 7
_LONG = 257
_LONG_AUDIO = 400_003  # 25 seconds, for models that are small enough
_LONG_AUDIO_ATTENTION_BYTES = 1 << 27  # with relative positions, a layer holds many tables of that size
_LARGEST_SUSPECT_BATCH = 64


@dataclass(frozen=True)
class Probe:
    """`sizes` names the axes that differ from their usual size, and `steps` follow a prompt on the graph's cache.

    With a `prompt`, no more tokens than that are run before the steps, and the rest of the cache is made up.
    """

    name: str
    sizes: Mapping[str, int] = field(default_factory=dict)
    padding: Padding = "none"
    content: Content = "random"
    token_ids: tuple[int, ...] = ()
    word_numbers: tuple[int, ...] = ()
    first_position: int = 0
    steps: tuple[int, ...] = ()
    beyond_limit: bool = False  # past a limit in the config, so the original may well refuse it
    prompt: int = 0
    first_layers_of: str | None = None
    near: int = 0  # the length that it is aimed at, if any

    def made_up(self, signature: Signature) -> int:
        if not (self.prompt and self.steps):
            return 0
        return max(self.sizes[str(signature.decoded_axis)] - self.prompt - sum(self.steps), 0)


def essential_probes(signature: Signature) -> Iterator[Probe]:
    """What every verification runs, whatever its budget."""
    yield Probe(USUAL)
    for name, axis in signature.dynamic_axes.items():
        for size in _essential_sizes(axis):
            yield at_size(signature, name, size)
    if len(signature.dynamic_axes) > 1:
        smallest = {name: axis.nearest(1) for name, axis in signature.dynamic_axes.items()}
        yield Probe("all_axes_smallest", smallest)
    yield from _padding_probes(signature)
    yield from _value_probes(signature)
    if signature.decoding and signature.decoding.cached:
        yield from _decoding_probes(signature)


def at_size(signature: Signature, name: str, size: int) -> Probe:
    """One axis at another size. A single row is enough for any other axis, and halves the work."""
    others = {} if signature.axes[name].kind == "batch" else one_row(signature)
    return Probe(f"{name}={size}", {**others, name: size})


def one_row(signature: Signature) -> dict[str, int]:
    return {name: axis.nearest(1) for name, axis in signature.dynamic_axes.items() if axis.kind == "batch"}


def token_inputs(signature: Signature) -> list[Input]:
    return [spec for spec in signature.inputs if spec.vocabulary]


def _essential_sizes(axis: Axis) -> list[int]:
    """The smallest sizes, and odd ones below and above the usual size."""
    if axis.kind == "batch":
        wanted = [1, 3]
    elif axis.kind == "side":
        wanted = [1, (axis.size * 3 // 2) | 1]
    elif axis.size > 1000:
        wanted = [1, (axis.size // 3) | 1, axis.size * 2 + 37]
    else:
        wanted = [1, 2, (axis.size // 2 - 1) | 1, axis.size * 4 + 3]
    sizes = {axis.nearest(size) for size in wanted} - {axis.size}
    return sorted(sizes or {axis.nearest(axis.size + 1)} - {axis.size})


def rows_of_tokens(signature: Signature, count: int) -> dict[str, int]:
    """Several rows along the first axis of each token input."""
    names = {spec.shape[0] for spec in token_inputs(signature)}
    return {name: axis.nearest(count) for name, axis in signature.axes.items() if name in names}


def padding_sides(signature: Signature) -> list[Padding]:
    if not any(spec.role == "mask" for spec in signature.inputs):
        return []
    if signature.decoding and not signature.decoding.takes_left_padding:
        return ["right"]
    decoder_only = signature.decoding is not None and not signature.decoding.has_encoder
    pads_left = any(spec.vocabulary and spec.vocabulary.pads_left for spec in signature.inputs)
    return ["left", "right"] if decoder_only or pads_left else ["right"]


def _padding_probes(signature: Signature) -> Iterator[Probe]:
    masked = {str(spec.shape[-1]) for spec in signature.inputs if spec.role == "mask"} & set(signature.axes)
    for side in padding_sides(signature):
        yield Probe(f"padded_{side}", rows_of_tokens(signature, 3), padding=side)
    for side in padding_sides(signature)[:1]:
        shorter = {name: signature.axes[name].nearest(signature.axes[name].size * 2 // 3 + 1) for name in masked}
        yield Probe(f"padded_{side}_5_rows", rows_of_tokens(signature, 5) | shorter, padding=side)


def _value_probes(signature: Signature) -> Iterator[Probe]:
    if any(spec.role in ("pixels", "waveform", "values") for spec in signature.inputs):
        yield Probe("extreme_values", one_row(signature), content="extremes")
    for spec in token_inputs(signature)[:1]:
        assert spec.vocabulary
        size = spec.vocabulary.size
        ends = tuple(sorted({*range(min(size, 6)), *range(max(size - 6, 0), size)}))
        yield from covering_tokens(signature, "vocabulary_ends", ends)
        # Some tokenizers reserve hundreds of ids; the last ones are those that a fine-tune added.
        special = tuple(sorted({*spec.vocabulary.special[:8], *spec.vocabulary.special[-24:]}))
        if set(special) - set(ends):
            yield from covering_tokens(signature, "added_tokens", special)


def covering_tokens(signature: Signature, name: str, token_ids: tuple[int, ...]) -> Iterator[Probe]:
    """One case, or several where fixed axes leave too little room for all the ids."""
    sizes, room = signature.usual_sizes | dict(with_tokens(signature, name, token_ids).sizes), len(token_ids)
    for spec in token_inputs(signature):
        assert spec.vocabulary
        *rows, length = (sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape or (1,))
        room = min(room, prod(rows) * max(length - len(spec.vocabulary.prefix) - len(spec.vocabulary.suffix), 1))
    for start in range(0, len(token_ids), max(room, 1)):
        yield with_tokens(signature, f"{name}_{start // room + 1}" if start else name, token_ids[start : start + room])


def with_tokens(signature: Signature, name: str, token_ids: tuple[int, ...]) -> Probe:
    """A case that holds these ids, in as many rows as they need."""
    sizes = one_row(signature)
    for spec in token_inputs(signature):
        assert spec.vocabulary
        rows_name, length_name = spec.shape[0], spec.shape[-1]
        if isinstance(length_name, str) and isinstance(rows_name, str):
            frame = len(spec.vocabulary.prefix) + len(spec.vocabulary.suffix)
            sizes[length_name] = signature.axes[length_name].nearest(min(len(token_ids) + frame, 64))
            needed = -(-len(token_ids) // max(sizes[length_name] - frame, 1))
            sizes[rows_name] = signature.axes[rows_name].nearest(max(needed, sizes.get(rows_name, 1)))
    return Probe(name, sizes, token_ids=token_ids)


def decoding(signature: Signature, name: str, prompt: int, sizes: Mapping[str, int]) -> Probe:
    axis_name = signature.decoded_axis
    assert axis_name
    total = signature.axes[axis_name].nearest(prompt + sum(DECODE_STEPS))
    steps = DECODE_STEPS if total > sum(DECODE_STEPS) else (1,) * (total - 1)
    is_batch = any(sizes.get(axis) != size for axis, size in one_row(signature).items())
    if is_batch and signature.decoding and signature.decoding.steps_batches_singly:
        steps = (1,) * sum(steps)
    return Probe(name, {**sizes, axis_name: total}, steps=steps)


def _decoding_probes(signature: Signature) -> Iterator[Probe]:
    yield decoding(signature, "decode_from_one_token", 1, one_row(signature))
    sides = padding_sides(signature)
    batch = decoding(signature, "decode_batch", _PROMPT, rows_of_tokens(signature, 3))
    yield replace(batch, name=f"decode_padded_{sides[0]}", padding=sides[0]) if sides else batch


def landmark_probes(signature: Signature) -> list[Probe]:
    """Both sides of each landmark, the likeliest to show a fault first."""
    ranked = [
        (rank, replace(probe, near=landmark.size if axis.kind == "length" else 0))
        for name, axis in signature.dynamic_axes.items()
        for landmark in axis.landmarks
        for rank, probe in _around(signature, name, landmark)
    ]
    for name, axis in signature.dynamic_axes.items():
        # A model with no landmark in reach still gets one long input.
        if axis.pair_work and axis.admits(_LONG) and all(landmark.size > 4 * _LONG for landmark in axis.landmarks):
            ranked.append((0, at_size(signature, name, _LONG)))
        if any(spec.role == "waveform" and spec.shape[-1:] == (name,) for spec in signature.inputs):
            fitting = int((_LONG_AUDIO_ATTENTION_BYTES / axis.pair_bytes) ** 0.5) if axis.pair_bytes else _LONG_AUDIO
            ranked.append((0, at_size(signature, name, axis.nearest(min(fitting, _LONG_AUDIO)))))
    ranked.sort(key=lambda entry: (entry[0], signature.estimate_work(entry[1].sizes)))
    return [probe for _, probe in ranked]


def _around(signature: Signature, name: str, landmark: Landmark) -> Iterator[tuple[int, Probe]]:
    axis, size = signature.axes[name], landmark.size
    if axis.kind == "side":
        sides = {other: size for other, each in signature.dynamic_axes.items() if each.kind == "side"}
        yield 0, Probe(f"native_size={size}", one_row(signature) | sides)
        return
    ranks = {size + 1: 0, size: 0 if size == axis.maximum else 1}
    if landmark.kind == "window":
        ranks |= {size - 1: 2, 2 * size + 1: 1}
    for length, rank in ranks.items():
        if axis.admits(length):
            beyond = landmark.kind == "limit" and length > size
            yield rank, replace(at_size(signature, name, length), beyond_limit=beyond)
    if name != signature.decoded_axis or not signature.decoding:
        return
    if signature.decoding.cached and landmark.kind != "limit" and axis.admits(size + 2):
        sides_padded = padding_sides(signature)
        yield 0, decoding(signature, f"decode_across_{size}", max(size - 4, 1), one_row(signature))
        if sides_padded:
            padded = decoding(signature, f"decode_padded_beyond_{size}", size + 3, rows_of_tokens(signature, 2))
            yield 2, replace(padded, padding=sides_padded[0])
    if landmark.kind != "window" and any(spec.role == "positions" for spec in signature.inputs):
        yield from _far_positions(signature, name, landmark)


def _far_positions(signature: Signature, name: str, landmark: Landmark) -> Iterator[tuple[int, Probe]]:
    """Large position ids on a short prompt reach a rotary limit for next to nothing."""
    assert signature.decoding
    axis, size = signature.axes[name], landmark.size
    sizes = one_row(signature) | {name: axis.nearest(8)}
    if size > sizes[name]:
        yield 0, Probe(f"positions_up_to_{size}", sizes, first_position=size - sizes[name])
    if axis.maximum is None and size > 4:
        steps = (1, 1, 2) if signature.decoding.cached else ()
        start = max(size - 5, 0)
        yield 0, Probe(f"positions_across_{size}", sizes, first_position=start, steps=steps, beyond_limit=True)


def at_suspect_size(signature: Signature, size: int) -> Iterator[Probe]:
    """All lengths or sides at this size at once, and each batch axis with short rows: the graph compares with it."""
    fitting = {
        name: axis.nearest(size)
        for name, axis in signature.dynamic_axes.items()
        if 0 <= axis.nearest(size) - size < axis.multiple
    }
    extents = {name: fit for name, fit in fitting.items() if signature.axes[name].kind != "batch"}
    if extents:
        near = size if all(signature.axes[name].pair_work for name in extents) else 0
        yield Probe(",".join(f"{name}={fit}" for name, fit in extents.items()), one_row(signature) | extents, near=near)
    short = {name: axis.nearest(4) for name, axis in signature.dynamic_axes.items() if axis.kind != "batch"}
    for name in fitting:
        if name not in extents and size <= _LARGEST_SUSPECT_BATCH:
            yield Probe(f"{name}={size}", one_row(signature) | short | {name: fitting[name]})


def decoding_through(signature: Signature, size: int) -> Iterator[Probe]:
    """Single steps while the cache passes this size. The essential cases do so for small ones."""
    is_cached = signature.decoding and signature.decoding.cached
    if is_cached and size > _PROMPT + 6 and signature.axes[str(signature.decoded_axis)].admits(size + 2):
        yield replace(decoding(signature, f"decode_across_{size}", size - 4, one_row(signature)), near=size)


def size_sweep(signature: Signature) -> list[Probe]:
    """Every small size, for faults that show at one size only."""
    reach = {"batch": 9, "length": 40, "side": 0}
    return [
        at_size(signature, name, size)
        for name, axis in signature.dynamic_axes.items()
        for size in range(1, reach[axis.kind] + 1)
        if axis.admits(size)
    ]


def word_sweep(signature: Signature) -> list[Probe]:
    """Every string that an input is drawn from, for faults in one category only."""
    specs = [spec for spec in signature.inputs if spec.words]
    count = max((len(spec.words) for spec in specs), default=0)
    firsts = [spec.shape[0] if spec.shape else 1 for spec in specs]
    sizes = {axis: signature.axes[axis].nearest(min(count, 256)) for axis in firsts if isinstance(axis, str)}
    rows = min((sizes[axis] if isinstance(axis, str) else axis for axis in firsts), default=1)
    spans = [range(start, min(start + rows, count)) for start in range(0, count, rows)]
    return [Probe(f"strings_{span[0]}_to_{span[-1]}", sizes, word_numbers=tuple(span)) for span in spans]


def vocabulary_sweep(signature: Signature) -> list[Probe]:
    """Every token id, for faults that show at one id only."""
    size = max((spec.vocabulary.size for spec in signature.inputs if spec.vocabulary), default=0)
    if not size:
        return []
    roomy = all(signature.axes[str(spec.shape[0])].dynamic for spec in token_inputs(signature))
    stride = 480 if roomy else max(min(signature.axes[str(s.shape[-1])].size for s in token_inputs(signature)) - 3, 1)
    spans = [range(start, min(start + stride, size)) for start in range(0, size, stride)]
    return [with_tokens(signature, f"token_ids_{span[0]}_to_{span[-1]}", tuple(span)) for span in spans]
