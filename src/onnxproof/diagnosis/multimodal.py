"""Tells a fault in a multimodal model's encoder from one in its other graphs, by the features between them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.case import Array
from onnxproof.diagnosis.place import Place, node_names
from onnxproof.graphs.program import Program
from onnxproof.graphs.recording import Recording
from onnxproof.processes.spool import Spooled

_GROSS = 1e-3
_MOST_ROWS_MATCHED = 4096


def place_among_graphs(
    program: Program, recording: Recording, desired: Spooled, floor: float, locate: Callable[[Recording], Place]
) -> Place:
    """`locate` names the module in some calls. `floor` is the error that the precision explains."""
    encoder = next(stage for stage in program.stages if stage.media)
    assert encoder.media
    [ours], [theirs] = (each.output(encoder.media.features) for each in (recording.outputs, desired))
    limit, path = max(_GROSS, floor), encoder.graph.path
    if ours.shape == theirs.shape and distance([Pair(ours, theirs)]).error <= limit:
        return locate(recording)
    calls = [call for call in recording.calls if call.path == path]
    place = replace(locate(replace(recording, calls=calls)), path=path)
    if ours.shape == theirs.shape and _are_reordered(ours, theirs, limit):
        cause = "Its features are the original's, in another order, so they take the wrong tokens' places."
        return replace(place, cause=cause, nodes=place.nodes or node_names(calls[0].graph.node[-1:]))
    return place


def _are_reordered(ours: Array, theirs: Array, limit: float) -> bool:
    rows = ours[:_MOST_ROWS_MATCHED]
    nearest = (2 * rows @ theirs.T - np.square(theirs).sum(1)).argmax(1)
    return len(set(nearest)) == len(rows) and distance([Pair(rows, theirs[nearest])]).error <= limit
