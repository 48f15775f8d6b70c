"""What a browser's WebAssembly back end is known not to load, or to run slowly, as far as a graph's file shows it.

This holds for the build of onnxruntime-web 1.31 that transformers.js imports, which is smaller than the full one.
"""

from collections.abc import Iterator

import onnx

from onnxproof.core.graph_walk import all_nodes
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.graph_file import GraphFile, all_tensors

_LACKING_TYPES: dict[int, str] = {
    onnx.TensorProto.DOUBLE: "float64",
    onnx.TensorProto.BFLOAT16: "bfloat16",
    onnx.TensorProto.INT16: "int16",
}
_DOMAINS = ("", "ai.onnx", "com.microsoft")
_LACKING_OPERATORS = frozenset(
    {"GatherBlockQuantized", "OptionalGetElement", "TfIdfVectorizer", "Tokenizer"}
    | {"RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}
)
_MEMORY_BYTES = 1 << 32
_TO_CHECK = "--runtime wasm checks your own version."


def remarks_on_wasm(bundle: Bundle) -> list[str]:
    if bundle.fault:
        return []
    sizes = {graph.path: sum(x.stat().st_size for x in (graph.path, *graph.data_files)) for graph in bundle.graphs}
    least = min(sum(sizes[path] for path in each.paths) for each in bundle.sets)
    if least >= _MEMORY_BYTES:
        return [f"It does not load on wasm in a browser: it has {least / 1e9:.1f} GB, and that memory ends at 4.3 GB."]
    for graph in bundle.graphs:
        if lacking := next(_lacking(graph), None):
            return [f"{graph.path.name} does not load on wasm in transformers.js, which lacks {lacking}. {_TO_CHECK}"]
    if any(node.op_type == "MatMulNBits" for graph in bundle.graphs for node in all_nodes(graph.model.graph)):
        return ["MatMulNBits is slow on wasm, so this may be slower there than float32. --runtime wasm times both."]
    return []


def _lacking(graph: GraphFile) -> Iterator[str]:
    types = [tensor.data_type for tensor in all_tensors(graph.model)]
    types += [kind.tensor_type.elem_type for kind in graph.types.values()]
    for node in all_nodes(graph.model.graph):
        if node.domain not in _DOMAINS or node.op_type in _LACKING_OPERATORS:
            yield f"the operator {node.op_type}"
        types += [each.i for each in node.attribute if (node.op_type, each.name) == ("Cast", "to")]
    yield from (_LACKING_TYPES[kind] for kind in types if kind in _LACKING_TYPES)
