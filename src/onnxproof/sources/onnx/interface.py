"""What a set of graphs takes and gives, before any size has been tried. Inputs get roles by name and by use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import DECODER_TOKENS
from onnxproof.core.signature import Axis, Decoding, Input, Output, Signature
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import cache_name, usual_name
from onnxproof.graphs.program import FILLED_IN, Port
from onnxproof.sources.onnx.usage import SideFiles, Usage

_BESIDE_THE_TOKENS = ("attention_mask", "token_type_ids", "position_ids")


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
        decoding = Decoding("input_ids", cached=True, has_encoder=False)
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
        own_name = DECODER_TOKENS if spec.name.startswith("decoder_") else "input_ids"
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
    if kind not in "biuf":
        raise OnnxproofError(
            f"{usage.graph.path} takes {name}, which is not a tensor of numbers that onnxproof can make. "
            "Give an original whose inputs are booleans, integers or float16 to float64."
        )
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
        vocabulary = side.vocabulary(size, framed=framed and name != DECODER_TOKENS)
        return replace(plain, role="tokens", vocabulary=vocabulary)
    by_name = name.endswith(("attention_mask", "input_mask"))
    if len(shape) in (2, 3) and (by_name or (kind != "f" and len(shape) == 2 and usage.is_attention_mask(name))):
        return replace(plain, role="mask", low=0)
    if name == "input_values":
        return replace(plain, role="waveform")
    return replace(plain, role="pixels") if name == "pixel_values" else plain
