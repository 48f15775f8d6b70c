"""The pieces that need no original: reading the stored precision, converting, and the task metrics."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from support.quantisers import plain

from onnxproof.comparison.distance import Pair, sums_of
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.inspection import stored_precision
from onnxproof.passes.halving import in_bfloat16, in_float16
from onnxproof.passes.table import PASSES, rewrite

MATRIX = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
HALF, LARGE = MATRIX.astype(np.float16), np.ones((8, 512))


def model_of(body, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 18]> g (float[8, 8] x) => (float[8, 8] y) {{ {body} }}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize(
    ("body", "weights", "expected"),
    [
        ("w = Cast<to = 1>(h) y = MatMul(x, w)", {"h": HALF}, "fp16"),
        ("w = DequantizeLinear(q, s) y = MatMul(x, w)", {"q": MATRIX.astype(np.int8), "s": np.float32(1)}, "int8"),
        ("y = MatMul(x, w)", {"w": HALF.astype(np.float32)}, "fp32"),
        ("y = MatMul(x, w)", {"w": MATRIX, "unused": LARGE.astype(np.int8)}, "fp32"),
        ("v = Cast<to = 1>(h) dead = MatMul(x, v) y = MatMul(x, w)", {"w": MATRIX, "h": LARGE.astype("f2")}, "fp32"),
        ("v = Cast<to = 1>(h) a = MatMul(x, v) y = MatMul(a, w)", {"w": MATRIX, "h": HALF}, "fp32"),
    ],
    ids=["half", "quantised", "rounded only", "unused tensor", "dead node", "no majority"],
)
def test_only_most_of_the_working_weights_earn_a_looser_rule(body, weights, expected, tmp_path):
    onnx.save(model_of(body, **weights), tmp_path / "model_fp16_quantized.onnx")
    assert stored_precision([read_graph(tmp_path / "model_fp16_quantized.onnx")]).precision == expected


def run_in_its_own_types(model):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": MATRIX})[0]


def test_values_that_would_overflow_stay_in_float32():
    def converted(peaks):
        body = "a = MatMul(x, w) large = Mul(a, factor) y = Div(large, factor)"
        return in_float16(model_of(body, w=MATRIX, factor=np.float32(16000)), peaks)

    assert not np.isfinite(run_in_its_own_types(converted({}))).all()
    guarded = converted({"large": 16000 * np.abs(MATRIX @ MATRIX).max()})
    np.testing.assert_allclose(run_in_its_own_types(guarded), MATRIX @ MATRIX, atol=0.02)
    assert {each.name: each.data_type for each in guarded.graph.initializer}["w"] == TensorProto.FLOAT16


def test_a_mask_keeps_its_lowest_float():
    mask = np.where(np.arange(8) < 4, 0, np.finfo(np.float32).min).astype(np.float32)
    model = in_float16(model_of("a = MatMul(x, w) b = Add(a, mask) y = Softmax(b)", w=MATRIX, mask=mask), {})
    kept = next(each for each in model.graph.initializer if each.name == "mask")
    np.testing.assert_array_equal(numpy_helper.to_array(kept), mask)
    np.testing.assert_allclose(run_in_its_own_types(model)[:, :4].sum(axis=1), 1, atol=1e-2)


def test_the_angles_of_a_timestep_stay_in_float32():
    rates = np.linspace(100, 1000, 8, dtype=np.float32)
    model = in_float16(model_of("angle = Mul(x, rates) a = Sin(angle) y = MatMul(a, w)", w=MATRIX, rates=rates), {})

    np.testing.assert_allclose(run_in_its_own_types(model), np.sin(MATRIX * rates) @ MATRIX, atol=0.02)
    assert {each.name: each.data_type for each in model.graph.initializer}["w"] == TensorProto.FLOAT16


def test_bfloat16_keeps_the_range_of_float32():
    model = in_bfloat16(model_of("y = MatMul(x, w)", w=1e10 * MATRIX))
    onnx.checker.check_model(model, full_check=True)
    assert model.graph.initializer[0].data_type == TensorProto.BFLOAT16
    np.testing.assert_allclose(run_in_its_own_types(model) / 1e10, MATRIX @ MATRIX, atol=0.1)


MERGED = """
<ir_version: 8, opset_import: ["" : 18]>
merged (float[8, 64] x, bool[1] use_cache_branch) => (float[8, 64] y, float[1] spare) {
    y, spare = If(use_cache_branch) <
        then_branch = later () => (float[8, 64] a, float[1] b) { p = MatMul(x, w) a = Neg(p) b = Abs(one) },
        else_branch = first () => (float[8, 64] c, float[1] d) { c = MatMul(x, w) d = Neg(one) }
    >
}
"""


@pytest.mark.parametrize(
    ("steps", "error", "share"), [(["O1", "fp16"], 2e-3, 0.5), (["int8"], 0.03, 0.25), (["q4"], 0.15, 0.125)]
)
def test_both_branches_of_a_merged_graph_change_and_still_share_one_data_file(steps, error, share, tmp_path):
    random, model, path = np.random.default_rng(0), onnx.parser.parse_model(MERGED), tmp_path / "merged.onnx"
    x, w = (random.normal(size=(rows, 64)).astype(np.float32) for rows in (8, 64))
    model.graph.initializer.extend(map(numpy_helper.from_array, (w, np.ones(1, np.float32)), ("w", "one")))
    onnx.save(model, path, save_as_external_data=True, location="merged.onnx_data")

    for step in steps:
        if step in PASSES:
            rewrite(tmp_path, step, path, path, {})
        else:
            path = plain(path, tmp_path / "quantised.onnx", step)

    assert path.with_suffix(".onnx_data").stat().st_size == share * w.nbytes
    session = onnxruntime.InferenceSession(path)
    for on_cache, sign in ((True, -1), (False, 1)):
        y, spare = session.run(None, {"x": x, "use_cache_branch": np.array([on_cache])})
        assert 0 < np.linalg.norm(y - sign * x @ w) < error * np.linalg.norm(x @ w)
        assert spare == -sign


def test_a_near_tie_is_no_disagreement_and_kl_is_in_nats():
    desired, actual = np.log([[0.55, 0.45], [0.9, 0.1]]), np.log([[0.45, 0.55], [0.1, 0.9]])
    metrics = sums_of([Pair(actual, desired)], are_scores=True).metrics()
    assert metrics == pytest.approx({"top1": 0.5, "kl": (0.1 * np.log(0.55 / 0.45) + 0.8 * np.log(9)) / 2})


def test_the_error_sees_a_scale_that_the_cosine_does_not():
    sums = sums_of([Pair(2 * MATRIX, MATRIX)], are_scores=False)
    assert (sums.metrics()["cosine"], sums.error) == pytest.approx((1, 1))
