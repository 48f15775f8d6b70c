"""Our own quantiser's roundings and graphs, in this process."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support.graphs import run_graph
from support.onnx_graphs import matrices, save_graph, save_optimised
from support.quantisers import plain, workbench_of

from onnxproof.core.case import Case
from onnxproof.core.signature import Axis, Input, Output, Signature
from onnxproof.graphs.dequantising import float_form
from onnxproof.graphs.graph_file import read_graph
from onnxproof.passes.quantising.rounding import Grid, rounded
from onnxproof.passes.quantising.storage import name_matches
from onnxproof.sources.weights import Weight
from onnxproof.verifier.audit.entries import audit, restore

IDS = np.arange(40).reshape(2, 20)


def relative_error(actual, desired):
    return np.linalg.norm(actual - desired) / np.linalg.norm(desired)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_audits_clean_with_an_exact_twin(path, source, weights, **feeds):
    original = SimpleNamespace(weights=lambda: [Weight(key, np.float32(each)) for key, each in weights.items()])
    form, twin = float_form(read_graph(path)), path.with_name("twin.onnx")
    quantised = [each for each in form.weights.values() if each.scaling]
    assert not form.obstacles
    assert [(each.matched, each.deviations) for each in audit(original, quantised)] == [(x.size, ()) for x in quantised]
    stored = restore(original, quantised, path.with_name("restored"))
    form.write(twin, {weight.place: each for weight, each in zip(quantised, stored, strict=True)})
    assert relative_error(run_graph(twin, **feeds)["y"], run_graph(source, **feeds)["y"]) < 1e-6


@pytest.mark.parametrize("width", [64, 24])
@pytest.mark.parametrize("head", ["y = Gemm<transB = 1>(flat, table, bias)", "y = MatMul(flat, copy)"])
@pytest.mark.parametrize(("recipe", "error"), [("int8", 0.04), ("w8", 0.02), ("q4", 0.15)])
def test_each_recipe_stores_a_tied_table_once_in_8_bits(recipe, error, head, width, tmp_path):
    weights = matrices(table=(400, width), w=(width, width), bias=(400,))
    text = f"""g (int64[2, 20] ids) => (float[40, 400] y) {{
        x = Gather(table, ids)  h = MatMul(x, w)  flat = Flatten<axis = 2>(h)  {head} }}"""
    source = save_graph(tmp_path / "a.onnx", text, weights | {"copy": weights["table"].T})

    target = plain(source, tmp_path / "b.onnx", recipe)

    onnx.checker.check_model(target)
    large = [each.data_type for each in onnx.load(target).graph.initializer if np.prod(each.dims) >= 400 * width]
    assert large == [onnx.TensorProto.UINT8]
    assert 0 < relative_error(run_graph(target, ids=IDS)["y"], run_graph(source, ids=IDS)["y"]) < error
    assert_audits_clean_with_an_exact_twin(target, source, weights, ids=IDS)


def test_int8_products_cannot_saturate_without_vnni(tmp_path):
    text = "g (float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }"
    source = save_graph(tmp_path / "a.onnx", text, {"w": np.ones((64, 64))})
    target, x = plain(source, tmp_path / "b.onnx", "int8"), np.ones((4, 64), np.float32)
    [codes] = (each for each in onnx.load(target).graph.initializer if len(each.dims) == 2)
    values = onnx.numpy_helper.to_array(codes)
    assert values.dtype == np.int8
    assert 2 * 255 * int(values.max()) < 2**15
    np.testing.assert_allclose(run_graph(target, x=x)["y"], 64, rtol=1e-5)


def test_static_int8_runs_a_residual_block_in_integers(tmp_path):
    generator = np.random.default_rng(0)
    weights = {name: generator.normal(0, 0.1, (16, 16, 3, 3)) for name in ("first", "second", "third")}
    weights["bias"] = generator.normal(size=16)
    text = """g (float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first, bias)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, second)
        d = Add(c, b)  e = Relu(d)  y = Conv<pads = [1, 1, 1, 1]>(e, third) }"""
    source = save_graph(tmp_path / "a.onnx", text, weights)
    inputs, axes = (Input("x", "float32", "values", ("N", 16, 8, 8)),), {"N": Axis("batch", 2)}
    workbench = workbench_of(source, Signature(None, inputs, (Output("y"),), axes))
    seen, x = generator.normal(size=(2, 16, 16, 8, 8)).astype(np.float32)
    workbench.measure_ranges([Case("calibration", {"x": seen})])

    target = plain(source, tmp_path / "b.onnx", "int8-static", workbench)

    fused = operators(save_optimised(target, tmp_path / "fused.onnx"))
    assert (fused.count("QLinearConv"), fused.count("QLinearAdd")) == (2, 1)
    assert relative_error(run_graph(target, x=x)["y"], run_graph(source, x=x)["y"]) < 0.05
    assert_audits_clean_with_an_exact_twin(target, source, weights, x=x)


@pytest.mark.parametrize("grid", [Grid(4, 32, asymmetric=True), Grid(7)])
def test_calibrated_rounding_does_less_harm_on_unseen_activations(grid):
    generator = np.random.default_rng(0)
    matrix, mixing = generator.normal(size=(48, 100)).astype(np.float32), generator.normal(size=(20, 100))
    seen, unseen = np.float32(generator.normal(size=(2, 500, 20)) @ mixing + generator.normal(size=(2, 500, 100)))

    def harm(activations):
        found = rounded(matrix, grid, activations)
        spread = (np.float32(each).repeat(grid.block or 100, 1) for each in (found.zero_points, found.scales))
        values = (found.codes - next(spread)) * next(spread)
        return relative_error(unseen @ values[:, :100].T, unseen @ matrix.T)

    assert harm(seen) < 0.7 * harm(None)
    assert harm(np.zeros_like(seen)) == harm(None)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("mlp", True), ("layers.1", True), ("layers.*.down", True), ("*down*", True), ("layers.11", False), ("ml", False)],
)
def test_a_pattern_names_whole_parts_of_a_path(pattern, matches):
    assert name_matches("model.layers.1.mlp.down.weight", pattern) == matches


def test_int8_stores_kernels_by_channel_and_leaves_computed_ones_alone(tmp_path):
    generator = np.random.default_rng(0)
    shapes = {"first": (16, 3, 3), "uneven": (16, 16, 3), "direction": (16, 16, 1)}
    kernels = {name: generator.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    kernels["uneven"] *= np.float32([0, *np.logspace(-3, 1, 15)])[:, None, None]
    text = """g (float[N, 3, 9] x) => (float[N, 16, 5] y, float[N, 16, 5] z) {
        wide = Conv(x, first)  y = Conv(wide, uneven)  computed = Neg(direction)  z = Conv(y, computed) }"""
    source, target = save_graph(tmp_path / "a.onnx", text, kernels), tmp_path / "b.onnx"

    plain(source, target, "int8")

    stored = {each.name for each in onnx.load(target).graph.initializer if each.name.endswith("_quantized")}
    x = generator.normal(size=(20, 3, 9)).astype(np.float32)
    actual, desired = (run_graph(path, x=x)["y"] for path in (target, source))
    assert stored == {"uneven_quantized"}
    assert (abs(actual - desired).max(axis=(0, 2)) <= 0.02 * abs(desired).max(axis=(0, 2))).all()
