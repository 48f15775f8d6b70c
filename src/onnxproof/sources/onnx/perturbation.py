"""The rounding noise of an ONNX original: a copy in which inputs and results change in their last bits at random."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from onnxproof.core.graph_walk import all_graphs
from onnxproof.graphs.functions import inlined
from onnxproof.graphs.graph_file import read_graph
from onnxproof.runtimes.linked_model import load_linked
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession

_FLOAT, _FLOAT16, _BFLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
# float64 is left alone: its rounding is far below the least noise that any output is granted.
_EPSILON: dict[int, float] = {_FLOAT: 2.0**-23, _FLOAT16: 2.0**-11, _BFLOAT16: 2.0**-8}
_RUNTIME_TYPES = {"tensor(float)": _FLOAT, "tensor(float16)": _FLOAT16}
_EXACT = frozenset(
    "Abs Ceil Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Floor Gather "  # noqa: SIM905
    "GatherElements GatherND GlobalMaxPool Identity If Loop Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu Reshape "
    "Round Scan ScatterElements ScatterND Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze "
    "Where".split()
)
# A long sum rounds at every term, and each runtime adds in an order of its own.
_SUMMING = (
    "MatMul",
    "Gemm",
    "Conv",
    "Einsum",
    "Reduce",
    "Pool",
    "CumSum",
    "Attention",
    "LSTM",
    "GRU",
    "RNN",
    "FT",
    "TreeEnsemble",
)
_SUMMING_ULPS = 3
_FIRST_OPSET_WITH_WHERE = 9
_FIRST_OPSET_WITHOUT_RANDOM_KERNELS = 22  # in ONNX Runtime


def open_perturbed(path: Path) -> OnnxRuntimeSession:
    """A session of the perturbed copy. Each run draws new noise."""
    content, real_path = _perturbed_model(path)  # apart, so that its protos are freed before the session is made
    return OnnxRuntimeSession(real_path, optimised=False, content=content)


def _perturbed_model(path: Path) -> tuple[bytes, Path]:
    model, real_path = load_linked(path)
    model = inlined(model)
    inferred = onnx.shape_inference.infer_shapes(read_graph(path).model)
    graphs = list(zip(all_graphs(model.graph), all_graphs(inferred.graph), strict=True))
    types = [{v.name: v.type.tensor_type.elem_type for v in (*g.input, *g.value_info, *g.output)} for _, g in graphs]
    types[0] |= _types_by_runtime(model, real_path, types[0])
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    if not opset:
        return model.SerializeToString(), real_path
    seeds = np.random.default_rng(0)
    # Inner graphs first, since rebuilding a graph copies the graphs in its nodes.
    for (graph, _), known in reversed(list(zip(graphs, types, strict=True))):
        rebuilt = onnx.GraphProto()
        rebuilt.node.extend(_perturbed_nodes(graph, known, seeds, opset))
        del graph.node[:]
        graph.node.extend(rebuilt.node)
    return model.SerializeToString(), real_path


def _types_by_runtime(model: onnx.ModelProto, path: Path, known: dict[str, int]) -> dict[str, int]:
    """The float types that ONNX cannot infer, behind ONNX Runtime's own operators. It tells those of any output."""
    unknown = [name for node in model.graph.node for name in node.output if name and name not in known]
    if not unknown:
        return {}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in unknown)
    found = OnnxRuntimeSession(path, optimised=False, content=model.SerializeToString()).output_types
    del model.graph.output[-len(unknown) :]
    return {name: _RUNTIME_TYPES[found[name]] for name in unknown if found[name] in _RUNTIME_TYPES}


def _perturbed_nodes(
    graph: onnx.GraphProto, types: dict[str, int], seeds: np.random.Generator, opset: int
) -> Iterator[onnx.NodeProto]:
    weights = {tensor.name for tensor in graph.initializer}
    moved = {v.name: f"{v.name}/moved" for v in graph.input if types[v.name] in _EPSILON and v.name not in weights}
    for name, result in moved.items():
        yield from _jitter(name, result, types[name], 1, seeds, opset)
    for node in graph.node:
        node.input[:] = [moved.get(name, name) for name in node.input]
        rounded = [] if node.op_type in _EXACT else [name for name in node.output if types.get(name) in _EPSILON]
        node.output[:] = [f"{name}/unmoved" if name in rounded else name for name in node.output]
        is_inexact = node.op_type in ("DFT", "STFT") and any(types[name] == _FLOAT for name in rounded)
        yield from _in_float64(node) if is_inexact else [node]
        for name in rounded:
            sums = types[name] == _FLOAT and any(word in node.op_type for word in _SUMMING)
            yield from _jitter(f"{name}/unmoved", name, types[name], _SUMMING_ULPS if sums else 1, seeds, opset)


def _in_float64(transform: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """In float32, ONNX Runtime's transforms lose far more than last bits, unless the length is a power of two."""
    result = transform.output[0]
    for index, name in enumerate(transform.input):
        if name and (index == 0 or (transform.op_type, index) == ("STFT", 2)):  # the signal and its window
            transform.input[index] = f"{result}/wide{index}"
            yield make_node("Cast", [name], [transform.input[index]], to=onnx.TensorProto.DOUBLE)
    transform.output[0] = f"{result}/wide"
    yield transform
    yield make_node("Cast", transform.output, [result], to=_FLOAT)


def _jitter(
    source: str, result: str, dtype: int, ulps: int, seeds: np.random.Generator, opset: int
) -> Iterator[onnx.NodeProto]:
    """The nodes that move `source` by a few ulps. Whole numbers stay, since sizes and masks must remain exact."""
    wide, factor, product, floor, rounded, chosen = (f"{result}/jitter{index}" for index in range(6))
    reach, seed = ulps * _EPSILON[dtype], int(seeds.integers(1, 1 << 24))
    guarded = opset >= _FIRST_OPSET_WITH_WHERE
    if dtype == _FLOAT:  # every node costs ONNX Runtime about 10 kB, so there are no needless casts
        wide, chosen = source, result
    else:
        yield make_node("Cast", [source], [wide], to=_FLOAT)
    if opset < _FIRST_OPSET_WITHOUT_RANDOM_KERNELS:
        yield make_node("RandomUniformLike", [wide], [factor], low=1 - reach, high=1 + reach, seed=float(seed))
    else:
        yield from _tossed(wide, factor, reach / 3**0.5, seed)  # with the variance of the uniform draw
    yield make_node("Mul", [wide, factor], [product if guarded else chosen])
    if guarded:
        yield make_node("Floor", [wide], [floor])
        yield make_node("Less", [floor, wide], [rounded])
        yield make_node("Where", [rounded, product, wide], [chosen])
    if dtype != _FLOAT:
        yield make_node("Cast", [chosen], [result], to=dtype)


def _tossed(like: str, result: str, step: float, seed: int) -> Iterator[onnx.NodeProto]:
    """The nodes that give 1 + `step` or 1 - `step` for each element, as the mask of a Dropout decides."""
    half, training, up, down, dropped, mask = (f"{result}/toss{index}" for index in range(6))
    for name, value in ((half, 0.5), (up, 1 + step), (down, 1 - step)):
        yield make_node("Constant", [], [name], value_float=value)
    yield make_node("Constant", [], [training], value=onnx.numpy_helper.from_array(np.array(True)))
    yield make_node("Dropout", [like, half, training], [dropped, mask], seed=seed)
    yield make_node("Where", [mask, up, down], [result])
