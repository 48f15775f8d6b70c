"""What a set of graphs takes and gives as a whole, before any size has been tried."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxproof.core import graph_names as names
from onnxproof.core.signature import Axis, Decoding, Input, Output, Signature
from onnxproof.graphs.aliases import cache_name, usual_name
from onnxproof.graphs.fillers import FILLED_IN
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.sources.onnx.inputs import read_inputs
from onnxproof.sources.onnx.side_files import SideFiles
from onnxproof.sources.onnx.usage import Usage

_OF_EACH_STEP = ("input_ids", "attention_mask", "position_ids")
_OPEN = Axis("length", 1)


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
    axes = {
        axis: Axis("length", fixed[axis], dynamic=False) if axis in fixed else _OPEN
        for spec in inputs
        for axis in spec.shape
        if isinstance(axis, str)
    }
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
    beside = [replace(ports[name], shape=tokens.shape) for name in _OF_EACH_STEP[1:] if name in ports]
    inputs, fixed = read_inputs([tokens, *beside], usage, side, {}, framed=False)
    return [replace(spec, name=usual_name(spec.name)) for spec in inputs], fixed
