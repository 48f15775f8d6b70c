"""From a probe to its arrays. A case depends on the seed and its name alone, so it can be made again by itself."""

import zlib
from collections.abc import Mapping
from math import prod

import numpy as np

from onnxproof.cases.probes import Probe
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Input, Signature

_GIB = 1 << 30
_MOST_INPUT_GIB, _MOST_ATTENTION_GIB, _MOST_USUAL_ATTENTION_GIB = 1, 4, 16
_MOST_TOKENS = 2_000_000  # each becomes a vector, so its own eight bytes say little


class TooLargeError(OnnxproofError, MemoryError):
    """Inputs that are too large to try. As a MemoryError, it is never taken for the model's refusal of them."""


def require_runnable_size(
    signature: Signature, source: str | None = None, sizes: Mapping[str, int] | None = None
) -> None:
    """Refuse, by estimate, the sizes that `source` gives, or else the usual ones, from which all probes start."""
    sizes = resolve_sizes(signature, sizes or {})
    counts = [(spec, prod(shape_of(spec, sizes))) for spec in signature.inputs]
    attention_gib = _MOST_ATTENTION_GIB if source else _MOST_USUAL_ATTENTION_GIB
    if sum(count * np.dtype(spec.dtype).itemsize for spec, count in counts) > _MOST_INPUT_GIB * _GIB:
        limit = f"{_MOST_INPUT_GIB} GiB of inputs"
    elif any(count > _MOST_TOKENS for spec, count in counts if spec.role == "tokens"):
        limit = f"{_MOST_TOKENS:,} tokens"
    elif signature.estimate_attention_bytes(sizes) > attention_gib * _GIB:
        limit = f"{attention_gib} GiB for one layer's attention"
    else:
        return
    shapes = ", ".join(f"{spec.name} {list(shape_of(spec, sizes))}" for spec in signature.inputs)
    advice = "Use fewer or shorter rows" if source else "Lower any shape flags, or make the model with smaller inputs"
    raise TooLargeError(f"{source or 'One case'} is too large to run ({shapes}): the limit is {limit}. {advice}.")


def build_case(signature: Signature, probe: Probe, seed: int) -> Case:
    """The probe's arrays. Raises TooLargeError before it allocates any."""
    require_runnable_size(signature)
    sizes = resolve_sizes(signature, probe.sizes)
    masks = _masks(signature, probe, sizes, _generator(seed, probe.name, "padding"))
    inputs: Arrays = {}
    for spec in signature.inputs:
        shape = shape_of(spec, sizes)
        mask = masks.get(spec.shape[: len(spec.shape) - (spec.role == "boxes")], np.ones(shape, bool))
        # Cases that vary only the decoder share the encoder's input, so that its result can be used again.
        shared = signature.decoding is not None and spec.role in ("pixels", "waveform", "values")
        generator = _generator(seed, f"{probe.content}{shape}" if shared else probe.name, spec.name)
        values = _values(spec, probe, shape, mask, generator)
        inputs[spec.name] = (-np.sort(-values) if spec.descending else values).astype(spec.dtype)
    made_up = probe.made_up(signature)
    steps = (sizes[str(signature.decoded_axis)] - made_up - sum(probe.steps), *probe.steps) if probe.steps else ()
    return Case(probe.name, inputs, steps, made_up=made_up, first_layers_of=probe.first_layers_of)


def resolve_sizes(signature: Signature, wanted: Mapping[str, int]) -> dict[str, int]:
    sizes = signature.usual_sizes | dict(wanted)
    for name, axis in signature.dynamic_axes.items():
        if axis.per:
            sizes[name] = -(-sizes[name] // sizes[axis.per]) * sizes[axis.per]
    return sizes


def shape_of(spec: Input, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)


def positions_from(mask: Array) -> Array:
    """Position ids as generation makes them: padding does not count."""
    return np.asarray(np.maximum(np.cumsum(mask, axis=-1) - 1, 0))


def _generator(seed: int, *names: str) -> np.random.Generator:
    return np.random.default_rng([seed, *(zlib.crc32(name.encode()) for name in names)])


def _masks(
    signature: Signature, probe: Probe, sizes: Mapping[str, int], generator: np.random.Generator
) -> dict[tuple[int | str, ...], Array]:
    """One mask for all inputs of the same axes: every row is padded by another amount, and one not at all."""
    masks = {}
    for spec in signature.inputs:
        if spec.role != "mask" or probe.padding == "none":
            continue
        shape = shape_of(spec, sizes)
        rows, length = int(np.prod(shape[:-1])), shape[-1]
        prompt = length - sum(probe.steps) if spec.shape[-1] == signature.decoded_axis else length
        is_made_up = probe.made_up(signature) and spec.shape[-1] == signature.decoded_axis
        most = probe.prompt // 2 if is_made_up else max(prompt - 3, prompt // 2)
        amounts = np.ceil(np.linspace(0, most, rows)) if rows > 1 else np.array([(most + 1) // 2])
        amounts = generator.permutation(amounts)[:, None]
        index = np.arange(length)
        masks[spec.shape] = (index >= amounts if probe.padding == "left" else index < length - amounts).reshape(shape)
    return masks


def _values(spec: Input, probe: Probe, shape: tuple[int, ...], mask: Array, generator: np.random.Generator) -> Array:
    match spec.role:
        case "mask":
            return np.where(mask, spec.high, spec.low)
        case "tokens":
            return _tokens(spec, probe, mask, generator)
        case "positions":
            return positions_from(mask) + probe.first_position
        case "segments":
            return np.sort(generator.integers(int(spec.low), int(spec.high) + 1, shape), axis=-1) * mask
        case "boxes":
            corners = generator.integers(int(spec.low), int(spec.high) + 1, (*shape[:-1], 2, 2))
            return np.sort(corners, axis=-2).reshape(shape)
    if spec.words:
        return _words(spec, probe, shape, generator)
    if probe.content == "extremes":
        return _extremes(spec, shape, generator)
    if np.dtype(spec.dtype).kind != "f":
        return generator.integers(int(spec.low), int(spec.high) + 1, shape)
    return np.asarray(spec.low + (spec.high - spec.low) * generator.random(shape, np.float32))


def _words(spec: Input, probe: Probe, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    """Drawn at random, or those that the probe numbers, one in all of each row."""
    chosen = generator.integers(len(spec.words), size=shape)
    if probe.word_numbers:
        rows = np.resize(probe.word_numbers, shape[:1]) % len(spec.words)
        chosen = np.broadcast_to(rows, shape[::-1]).T
    return np.asarray(np.array(spec.words, object)[chosen], object)


def _extremes(spec: Input, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    """Patches at both ends of the range: noise averages out in the first layer, and patches do not."""
    coarse = generator.random(tuple(min(size, 6) for size in shape)) < 0.5
    chosen = coarse[np.ix_(*(np.arange(size) * min(size, 6) // size for size in shape))]
    values = np.where(chosen, spec.high, spec.low)
    if np.dtype(spec.dtype).kind != "f":
        return values
    # Exactly constant patches leave normalisation layers nothing but rounding error to amplify.
    return np.asarray(values + np.where(chosen, -1, 1) * (spec.high - spec.low) * 0.1 * generator.random(shape) ** 2)


def _tokens(spec: Input, probe: Probe, mask: Array, generator: np.random.Generator) -> Array:
    vocabulary = spec.vocabulary
    assert vocabulary
    ordinary = np.ones(vocabulary.size, bool)
    ordinary[[*vocabulary.special, *vocabulary.prefix, *vocabulary.suffix, *vocabulary.reserved]] = False
    pool = np.flatnonzero(ordinary) if ordinary.any() else np.arange(vocabulary.size)
    rows = mask.reshape(-1, mask.shape[-1])
    # Some heads insist on the same number of end tokens in every row.
    wanted = [i for i in probe.token_ids if i < vocabulary.size and (len(rows) == 1 or i not in vocabulary.suffix)]
    wanted = [each for each in wanted if each not in vocabulary.reserved]
    tokens = np.full(rows.shape, vocabulary.pad)
    for row, attended in zip(tokens, rows, strict=True):
        body = generator.choice(pool, int(attended.sum()))
        start = len(vocabulary.prefix) if len(body) > len(vocabulary.prefix) + len(vocabulary.suffix) else 0
        end = max(len(body) - len(vocabulary.suffix), 0)
        body[:start] = vocabulary.prefix[:start]
        body[end:] = vocabulary.suffix[len(vocabulary.suffix) - (len(body) - end) :]
        taken, wanted = wanted[: end - start], wanted[end - start :]
        body[start : start + len(taken)] = taken
        row[attended] = body
    return tokens.reshape(mask.shape)
