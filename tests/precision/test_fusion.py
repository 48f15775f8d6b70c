"""O2 fuses what computes attention or a skip norm, leaves look-alikes alone, and changes no result."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from support.graphs import run_graph

from onnxproof.core.graph_walk import all_nodes
from onnxproof.diagnosis.place import scope_of
from onnxproof.passes.table import rewrite

DECODER = Path(__file__).parents[1] / "released" / "0.1.0" / "t5-onnx" / "decoder_model_merged.onnx"
WEIGHTS = {"wq": (12, 12), "wk": (12, 12), "wv": (12, 12), "narrow": (12, 4), "gain": (12,), "shift": (12,)}
WEIGHTS |= {"per_head": (3, 1, 1), "one_row": (1, 5, 12)}
INTERFACE = """
<ir_version: 10, opset_import: ["": 18]>
layer (float[batch, length, 12] x, float[batch, keys, 12] memory, bool[batch, 1, 1, keys] seen,
       float[batch, 3, past, 4] past_k, float[batch, 3, past, 4] past_v) => (float[batch, length, 12] y {outputs})
<float zero = {{0}}, float half = {{0.5}}, float two = {{2}}, float lowest = {{-3.4028234e38}}, float mild = {{-3}},
 int64[1] last = {{-1}}, int64[2] heads = {{-1, 4}}, int64[4] split = {{0, 0, -1, 4}}, int64[3] merge = {{0, 0, 12}}>
"""
ATTENTION = {
    "queries": """rows = Shape<end=2>(x)  target = Concat<axis=0>(rows, heads)
        q0 = MatMul(x, wq)  q1 = Reshape(q0, target)  q = Transpose<perm=[0,2,1,3]>(q1)""",
    "projections": "k0 = MatMul(memory, wk)  v0 = MatMul(memory, wv)",
    "heads": """k1 = Reshape(k0, split)  k2 = Transpose<perm=[0,2,1,3]>(k1)
        v1 = Reshape(v0, split)  v2 = Transpose<perm=[0,2,1,3]>(v1)""",
    "cache": "k = Identity(k2)  v = Identity(v2)",
    "product": "kt = Transpose<perm=[0,1,3,2]>(k)  raw = MatMul(q, kt)  s = Div(raw, two)",
    "mask": "bias = Where(seen, zero, lowest)  m = Add(s, bias)",
    "softmax": '["encoder.0.attention/Softmax"] p = Softmax(m)',
    "values": "a = MatMul(p, v)",
    "merge": "b = Transpose<perm=[0,2,1,3]>(a)  y = Reshape(b, merge)",
}
INFINITE_MASK = "infinity = Log(zero)  bias = Where(seen, zero, infinity)  m = Add(bias, s)"
FUSED = {
    "padding mask": {},
    "no mask": {"mask": "m = Identity(s)"},
    "cache": {
        "cache": "k = Concat<axis=2>(past_k, k2)  v = Concat<axis=2>(past_v, v2)",
        "mask": "m = Add(s, per_head)",
    },
    "two biases": {"mask": "bias = Where(seen, zero, lowest)  n = Add(per_head, s)  m = Add(n, bias)"},
    "filled mask": {"mask": "m = Where(seen, s, lowest)"},
    "mask as large as the scores": {
        "mask": "size = Shape(s)  unseen = Not(seen)  wide = Expand(unseen, size)  m = Where(wide, lowest, s)"
    },
    "scale from the shape": {
        "product": """size = Shape<start=-1>(q)  width = Cast<to=1>(size)  root = Sqrt(width)  factor = Div(half, root)
            kt = Transpose<perm=[0,1,3,2]>(k)  qs = Mul(q, factor)  ks = Mul(factor, kt)  s = MatMul(qs, ks)"""
    },
    "guard against NaN": {
        "mask": INFINITE_MASK,
        "values": "lost = IsNaN(p)  safe = Where(lost, zero, p)  a = MatMul(safe, v)",
    },
    "empty rows zeroed": {
        "values": "ones = Cast<to=1>(seen)  any = ReduceMax(ones, last)  pv = MatMul(p, v)  a = Mul(pv, any)"
    },
}
PLAIN = {
    "softmax over the queries": {"mask": "m = Identity(s)", "softmax": "p = Softmax<axis=2>(m)"},
    "one head of keys": {"projections": "k0 = MatMul(memory, narrow)  v0 = MatMul(memory, narrow)"},
    "one row of keys": {"projections": "k0 = MatMul(one_row, wk)  v0 = MatMul(memory, wv)"},
    "capped scores": {"mask": "m = Tanh(s)"},
    "a filler that does not hide": {"mask": "m = Where(seen, s, mild)"},
    "scaled bias": {"mask": "bias = Where(seen, zero, mild)  n = Add(s, bias)  m = Mul(n, half)"},
    "weights as an output": {"outputs": ", float[batch, 3, length, keys] p"},
    "heads not put back": {"merge": "size = Shape(x)  y = Reshape(a, size)"},
}
RESIDUAL = "h = MatMul(x, wq)  total = Add(h, x)"
RMS = """squares = Pow(total, two)  mean = ReduceMean(squares, {axes})  raised = Add(mean, half)  root = Sqrt(raised)
    factor = Reciprocal(root)  unit = Mul(total, factor)  y = Mul(gain, unit)"""


def saved(folder, body, outputs=""):
    model, rng = onnx.parser.parse_model(INTERFACE.format(outputs=outputs) + f"{{{body}}}"), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.4, shape).astype("f"), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def attention(folder, outputs="", **changes):
    return saved(folder, "\n".join((ATTENTION | changes).values()), outputs)


def layer_inputs():
    """The rows are padded on the left, on the right, and throughout."""
    rng, seen = np.random.default_rng(1), np.array([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
    for batch, length, past in ((3, 4, 2), (1, 1, 0)):
        shapes = {"x": (length, 12), "memory": (5, 12), "past_k": (3, past, 4), "past_v": (3, past, 4)}
        feeds = {name: rng.normal(size=(batch, *shape)).astype("f") for name, shape in shapes.items()}
        yield feeds | {"seen": seen[:batch, None, None]}


def optimised_alike(source, folder, inputs):
    """The nodes of the optimised graph, which gave the results of the plain one."""
    target, options = folder / "O2.onnx", onnxruntime.SessionOptions()
    rewrite(folder, "O2", source, target, {})
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain, fused = (onnxruntime.InferenceSession(path, options) for path in (source, target))
    assert [each.name for each in plain.get_outputs()] == [each.name for each in fused.get_outputs()]
    for feeds in inputs:
        for expected, actual in zip(plain.run(None, feeds), fused.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False, strict=True)
    return list(all_nodes(onnx.load(target).graph))


def counts(nodes):
    return Counter(node.op_type for node in nodes)


@pytest.mark.parametrize("form", FUSED)
def test_attention_is_fused_and_keeps_its_module(form, tmp_path):
    nodes = optimised_alike(attention(tmp_path, **FUSED[form]), tmp_path, layer_inputs())
    assert [scope_of(node) for node in nodes if node.op_type == "MultiHeadAttention"] == ["encoder.0.attention"]
    assert (counts(nodes)["Softmax"], counts(nodes)["MatMul"], counts(nodes)["FusedMatMul"]) == (0, 3, 0)


@pytest.mark.parametrize("form", PLAIN)
def test_what_the_operator_cannot_compute_stays_plain(form, tmp_path):
    found = counts(optimised_alike(attention(tmp_path, **PLAIN[form]), tmp_path, layer_inputs()))
    assert (found["Softmax"], found["MultiHeadAttention"]) == (1, 0)


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (f"{RESIDUAL} y = LayerNormalization<epsilon=0.1>(total, gain, shift)", ["SkipLayerNormalization"]),
        (
            f"{RESIDUAL} early = Tanh(total)  n = LayerNormalization(total, gain)  y = Mul(n, early)",
            ["SkipLayerNormalization"],
        ),
        (f"{RESIDUAL} {RMS.format(axes='last')}", ["SkipSimplifiedLayerNormalization"]),
        (f"{RESIDUAL} second = Neg(last) {RMS.format(axes='second')}", []),
        ("mean = ReduceMean(x, last)  total = Add(mean, x)  y = LayerNormalization(total, gain, shift)", []),
    ],
    ids=["layer norm", "sum read again", "RMS norm", "mean over the tokens", "broadcast sum"],
)
def test_skip_norms(body, fused, tmp_path):
    nodes = optimised_alike(saved(tmp_path, body), tmp_path, layer_inputs())
    assert [node.op_type for node in nodes if node.op_type.startswith("Skip")] == fused


def decoder_inputs():
    rng, sizes = np.random.default_rng(0), {"batch_size": 2}
    feeds = {"input_ids": rng.integers(2, 9, (2, 3)), "encoder_attention_mask": np.array([[0, 1, 1, 1, 0], [0] * 5])}
    for value in onnx.load(DECODER).graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            shape = [each.dim_value or sizes.get(each.dim_param, 5) for each in value.type.tensor_type.shape.dim]
            feeds[value.name] = rng.normal(size=shape).astype("f")
    return [feeds | {"use_cache_branch": np.array([cached])} for cached in (False, True)]


def test_both_branches_of_an_exported_decoder_are_fused(tmp_path):
    found = counts(optimised_alike(DECODER, tmp_path, decoder_inputs()))
    layers = counts(all_nodes(onnx.load(DECODER).graph))["Softmax"]
    assert (found["MultiHeadAttention"], found["Softmax"]) == (layers, 0)
    assert found["SkipSimplifiedLayerNormalization"] == layers * 3 // 2


def test_a_fused_decoder_converts_to_float16(tmp_path):
    half = tmp_path / "half.onnx"
    rewrite(tmp_path, "O2", DECODER, half, {})
    rewrite(tmp_path, "fp16", half, half, {})
    for feeds in decoder_inputs():
        expected, actual = (run_graph(path, **feeds)["logits"] for path in (DECODER, half))
        assert 0 < abs(actual - expected).max() < 0.01 * abs(expected).max()
