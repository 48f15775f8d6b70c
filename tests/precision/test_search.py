"""`compress` and its search, on a graph of which one layer cannot take rounded activations."""

import numpy as np
import onnx
import pytest
from support.command_line import run_onnxproof
from support.onnx_graphs import matrices, save_graph

import onnxproof
from onnxproof.passes.quantising.search import plan_near_the_floor
from onnxproof.views.html_report import html_text

WEIGHTS = matrices(**{f"layers.{index}.weight": (64, 64) for index in range(4)})
# One channel is huge where it enters layer 2, which ignores it.
WEIGHTS["layers.2.weight"][0] = 0
WEIGHTS["outlier"] = np.eye(64)[0] * 1000
TEXT = """g (float[rows, 64] x) => (float[rows, 64] y) {
    a = MatMul(x, "layers.0.weight")  b = MatMul(a, "layers.1.weight")  c = Add(b, outlier)
    d = MatMul(c, "layers.2.weight")  y = MatMul(d, "layers.3.weight") }"""
JUDGING, CALIBRATION = ([{"x": each}] for each in np.random.default_rng(0).normal(size=(2, 80, 64)).astype(np.float32))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float32")
    (folder / "config.json").write_text("{}")
    return save_graph(folder / "model.onnx", TEXT, WEIGHTS)


def compress(graph, output, **options):
    return onnxproof.compress(graph, output, **{"quantize": "int8", "inputs": JUDGING, "budget": 0} | options)


def stored(report):
    return {each.name: (each.stored, each.why) for each in report.checks[-1].compression.layers if each.why != "recipe"}


def test_the_search_spares_the_one_layer_that_does_the_harm(graph, tmp_path):
    before = graph.read_bytes()
    report = compress(graph, tmp_path / "out", calibration=CALIBRATION, keep_float="layers.0")
    assert stored(report) == {"layers.0.weight": ("float32", "asked"), "layers.2.weight": ("w8", "sensitive")}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"config.json", "model.onnx", "onnxproof.json"}
    operators = [node.op_type for node in onnx.load(tmp_path / "out" / "model.onnx").graph.node]
    assert [operators.count(each) for each in ("MatMul", "MatMulInteger", "MatMulNBits")] == [2, 2, 0]
    assert graph.read_bytes() == before
    page = html_text(report)
    assert page.count('<rect class="bar spared" x=') == 2
    assert "since they did the most harm: layers.2.weight" in page
    assert onnxproof.Report.load(tmp_path / "out" / "onnxproof.json").checks[-1].compression.rounds == 1


def test_a_search_that_cannot_pass_within_the_size_says_how_close_it_came(graph, tmp_path):
    with pytest.raises(onnxproof.AtolError, match=r"where --m.* the search's best.* raise --max-size") as raised:
        compress(graph, tmp_path / "out", quantize="q4", min_cosine=0.9999, max_size=0.016, diagnose=False)
    assert 0.014 < raised.value.report.checks[-1].bytes / 1e6 <= 0.016
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": ()}, "Say how to compress"),
        ({"quantize": (), "dtype": "fp16", "max_size": 1}, "Add --quantize"),
        ({"max_size": 0}, "above 0"),
        ({"max_size": 0.001}, "takes over .* MB in 8 bits"),
        ({"keep_float": "layer.2"}, "matches no layer.* as in layers.2"),
        ({"calibration": [{"x": CALIBRATION[0]["x"][:3]}]}, "at least 8 samples"),
        ({"calibration": JUDGING}, "in both --calibration and --inputs"),
        ({"calibration": CALIBRATION, "search": False}, "--no-search"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(graph, tmp_path, options, message):
    with pytest.raises(onnxproof.OnnxproofError, match=message):
        compress(graph, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_the_float32_graph_is_never_replaced(graph):
    before = graph.read_bytes()
    result = run_onnxproof("compress", graph.parent, graph.parent, "--quantize", "w8", "--overwrite")
    assert (result.returncode, graph.read_bytes()) == (2, before)
    assert "--layout hub" in result.stderr


def test_compressing_in_place_keeps_the_graph_and_its_earlier_variants(graph, tmp_path):
    compress(graph, tmp_path, quantize="w8", layout="hub")
    compress(tmp_path / "onnx" / "model.onnx", tmp_path, quantize="w8", overwrite=True)
    graphs = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.onnx")}
    assert graphs == {"model.onnx", "onnx/model.onnx", "onnx/model_w8.onnx"}


def test_a_graph_with_batch_norms_and_external_constants_is_its_own_original(tmp_path):
    generator = np.random.default_rng(0)
    weights = {"conv.weight": generator.normal(size=(16, 16, 3)), "head.weight": generator.normal(size=(16, 16, 1))}
    weights |= {name: generator.uniform(0.5, 2, 16) for name in ("gain", "shift", "mean", "variance")}
    text = """g (float[rows, 16, 32] x) => (float[rows, 16, 30] y) {
        a = Conv(x, "conv.weight")  b = BatchNormalization(a, gain, shift, mean, variance)  c = Relu(b)
        d = Conv(c, "head.weight")  e = Add(d, first)  y = Mul(e, second) }"""
    model = onnx.load(save_graph(tmp_path / "a.onnx", text, weights))
    for name in ("first", "second"):
        values = onnx.numpy_helper.from_array(generator.normal(size=(16, 30)).astype(np.float32))
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=values))
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, convert_attribute=True)
    judging, seen = ([{"x": each}] for each in generator.normal(size=(2, 16, 16, 32)).astype(np.float32))

    report = compress(tmp_path / "a.onnx", tmp_path / "out", quantize="int8-static", inputs=judging, calibration=seen)

    check = report.checks[-1]
    assert (check.twin.verdict, check.weights.matched) == ("pass", check.weights.values)


@pytest.mark.parametrize(("shares", "taken"), [({0: 1.5, 60: 0.55, 80: 0.45, 95: 0.44}, 60), ({0: 3, 95: 0.9}, 100)])
def test_a_margin_that_no_plan_reaches_does_not_cost_every_move(shares, taken):
    assert plan_near_the_floor(shares, 0.35, otherwise=100) == taken


def test_constant_nodes_are_quantised_and_a_setting_stays_an_input(tmp_path):
    text = "g (float[rows, 64] x, float gain) => (float[rows, 64] y) { a = MatMul(x, w)  y = Mul(a, gain) }"
    model = onnx.load(save_graph(tmp_path / "a.onnx", text, {"gain": 2.0}))
    values = onnx.numpy_helper.from_array(WEIGHTS["layers.0.weight"].astype(np.float32))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=values))
    onnx.save(model, tmp_path / "a.onnx")

    compress(tmp_path / "a.onnx", tmp_path / "out")

    small = onnx.load(tmp_path / "out" / "a.onnx").graph
    assert "MatMulInteger" in {node.op_type for node in small.node}
    assert [port.name for port in small.input] == ["x", "gain"]


def test_a_graph_with_nothing_to_quantise_is_refused(tmp_path):
    path = save_graph(tmp_path / "a.onnx", "g (float[rows, 64] x) => (float[rows, 64] y) { y = Tanh(x) }")
    with pytest.raises(onnxproof.OnnxproofError, match="would change nothing"):
        compress(path, tmp_path / "out")


def test_each_use_of_a_shared_layer_has_its_own_range(tmp_path):
    text = "g (float[rows, 64] x) => (float[rows, 64] y) { a = MatMul(x, w)  b = Mul(a, gain)  y = MatMul(b, w) }"
    path = save_graph(tmp_path / "a.onnx", text, matrices(w=(64, 64)) | {"gain": 50.0})

    assert stored(compress(path, tmp_path / "out", quantize="int8-static", calibration=CALIBRATION)) == {}


def test_a_graph_behind_a_link_is_never_replaced(graph, tmp_path):
    (tmp_path / "model.onnx").symlink_to(graph)
    with pytest.raises(onnxproof.OnnxproofError, match="would replace the float32 graphs"):
        compress(tmp_path, graph.parent, overwrite=True)


def test_a_convolution_that_is_spared_unpacks_its_kernel_at_load_time(tmp_path):
    weights = {name: np.random.default_rng(0).normal(0, 0.25, (16, 16, 1)) for name in ("first", "second")}
    weights["second"] = weights["second"][::-1] * (np.arange(16) > 0)[:, None]
    weights["outlier"] = np.eye(16)[:, :1] * 1000
    text = """g (float[rows, 16, 32] x) => (float[rows, 16, 32] y) {
        a = Conv(x, first)  b = Add(a, outlier)  c = Conv(b, second)  y = Add(c, x) }"""
    judging, seen = ([{"x": x}] for x in np.random.default_rng(1).normal(size=(2, 16, 16, 32)).astype(np.float32))
    path = save_graph(tmp_path / "a.onnx", text, weights)

    report = compress(path, tmp_path / "out", quantize="int8-static", inputs=judging, calibration=seen)

    assert stored(report) == {"second": ("w8", "sensitive")}
    nodes = onnx.load(tmp_path / "out" / "a.onnx").graph.node
    makers = {name: node.op_type for node in nodes for name in node.output}
    assert [makers[node.input[1]] for node in nodes if node.op_type == "Conv"] == ["DequantizeLinear", "Mul"]
