"""The files that one traced part becomes."""

from collections import Counter

import onnx

from onnxproof.core import graph_names as names
from onnxproof.core.graph_walk import all_nodes
from onnxproof.exporters.request import Part, Piece, Traced
from onnxproof.exporters.torch import decoder_forms
from onnxproof.exporters.torch.file_layout import lay_out


def files_of(traced: Traced, part: Part) -> dict[str, list[Piece]]:
    model = onnx.load_from_string(traced.graph)
    files = {{"model": names.MODEL_FILE, "encoder": names.ENCODER_FILE, "decoder": names.DECODER_FILE}[part]: model}
    if part == "decoder" and any(value.name.startswith(names.PAST) for value in model.graph.input):
        first, later = decoder_forms.first_step(model), decoder_forms.later_steps(model)
        merged = decoder_forms.merged(model, first, later)
        files = {names.DECODER_FILE: first, names.DECODER_WITH_PAST_FILE: later, names.MERGED_DECODER_FILE: merged}
    pieces: dict[str, list[Piece]] = {}
    for name, form in files.items():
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
