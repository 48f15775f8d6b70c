"""`--map`: the user's word on which of a graph's tensors is which of the original's."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.graphs.aliases import cache_name
from onnxproof.graphs.fillers import FILLED_IN
from onnxproof.graphs.graph_file import GraphFile

GivenNames = Mapping[str, str] | Sequence[str]


def read_name_map(given: GivenNames, graphs: Sequence[GraphFile]) -> dict[str, str]:
    """Checks all that can be checked before the original is loaded."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [_split(text) for text in ([given] if isinstance(given, str) else given)]
    tensors = list(dict.fromkeys(port.name for graph in graphs for port in (*graph.inputs, *graph.outputs)))
    mapping: dict[str, str] = {}
    for theirs, ours in pairs:
        if not (isinstance(theirs, str) and isinstance(ours, str)):
            raise OnnxproofError(f"The name map pairs {theirs!r} with {ours!r}. Give names, as strings.")
        if theirs not in tensors:
            advice = f"The graph's name comes first: {ours}={theirs}." if ours in tensors else _nearest(theirs, tensors)
            raise OnnxproofError(f"--map {theirs}={ours}: the graph has no input or output {theirs}. {advice}")
        if mapping.setdefault(theirs, ours) != ours:
            raise OnnxproofError(f"--map binds {theirs} to both {mapping[theirs]} and {ours}. Give one of them.")
    return mapping


def check_targets(mapping: Mapping[str, str], graphs: Sequence[GraphFile], signature: Signature) -> None:
    inputs, outputs = [spec.name for spec in signature.inputs], [output.name for output in signature.outputs]
    if names.DECODER_TOKENS in inputs:
        inputs += [names.ENCODER_STATES, names.ENCODER_MASK]
        outputs += ["last_hidden_state"]
    graph_inputs = {port.name for graph in graphs for port in graph.inputs}
    for theirs, ours in mapping.items():
        is_input = theirs in graph_inputs
        side, known, cache = ("input", inputs, names.PAST) if is_input else ("output", outputs, names.PRESENT)
        if not (ours in known or (is_input and ours in FILLED_IN) or cache_name(ours, cache) == ours):
            raise OnnxproofError(f"--map {theirs}={ours}: the original has no {side} {ours}. {_nearest(ours, known)}")


def _split(text: str) -> tuple[str, str]:
    theirs, _, ours = (part.strip() for part in str(text).rpartition("="))
    if not theirs or not ours:
        raise OnnxproofError(f"--map {text} lacks a name. Write ONNX_NAME=NAME, such as input_1=input_ids.")
    return theirs, ours


def _nearest(name: str, known: Collection[str]) -> str:
    nearest = get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"It has {some_of(known, 8)}."
