"""Float twins: copies of a bundle's graphs with the original's weights put back, and no activation rounded."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from onnxproof.core.graph_walk import all_nodes
from onnxproof.core.options import Precision
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.float_form import FloatForm
from onnxproof.graphs.weights import GraphWeight
from onnxproof.processes.hosts import Host
from onnxproof.processes.limits import Effort
from onnxproof.sources.original import Original
from onnxproof.verifier.audit.entries import restore
from onnxproof.verifier.overflows import holds_float16

_APPROXIMATE = ("FastGelu",)  # an optimiser's approximations are about as close as float16


def write_twin(
    bundle: Bundle, forms: Sequence[FloatForm], also: Collection[GraphWeight], host: Host[Original], scratch: Path
) -> Bundle:
    """The twin, in a new folder. The quantised weights are put back, and of the others those in `also`."""
    folder, places = Path(tempfile.mkdtemp(dir=scratch)), {(each.graph, each.place) for each in also}
    paths = {}
    for number, form in enumerate(forms):
        weights = [each for each in form.weights.values() if each.scaling or (each.graph, each.place) in places]
        path = paths[form.file.path] = folder / str(number) / form.file.path.name
        path.parent.mkdir()
        effort = Effort(weight_bytes=4 * sum(each.size for each in weights))
        stored = host.call(restore, weights, path.with_name("restored"), effort=effort)
        form.write(path, {weight.place: each for weight, each in zip(weights, stored, strict=True)})
    return Bundle(folder, bundle.renamed(paths.__getitem__).sets)


def precision_of_twin(twin: Bundle) -> Precision:
    """Float32, unless the graph gives up precision in other ways than by quantising."""
    nodes = (node for graph in twin.graphs for node in all_nodes(graph.model.graph))
    return "fp16" if holds_float16(twin) or any(node.op_type in _APPROXIMATE for node in nodes) else "fp32"
