"""The files that one traced part becomes."""

from collections import Counter

import onnx

from onnxproof.core import graph_names as names
from onnxproof.core.graph_walk import all_nodes
from onnxproof.exporters.request import Part
from onnxproof.exporters.torch.file_layout import lay_out
from onnxproof.exporters.traced import Piece, Traced

_FILES = {
    "model": (names.MODEL_FILE,),
    "encoder": (names.ENCODER_FILE,),
    "decoder": (names.DECODER_FILE, names.DECODER_WITH_PAST_FILE, names.MERGED_DECODER_FILE),
}


def files_of(traced: Traced, part: Part) -> dict[str, list[Piece]]:
    pieces: dict[str, list[Piece]] = {}
    for name, graph in zip(_FILES[part], traced.graphs, strict=False):
        form = onnx.load_from_string(graph)
        _make_node_names_unique(form.graph)
        pieces |= lay_out(form, name)
    return pieces


def _make_node_names_unique(graph: onnx.GraphProto) -> None:
    """From the module's name to `bert.encoder.layer.7.output.dense/MatMul`."""
    counts: Counter[str] = Counter()
    for node in all_nodes(graph):
        name = f"{node.name}/{node.op_type}"
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
