"""Graphs that are valid ONNX and unlike our own: functions, new versions, narrow types and other file formats."""

import os
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from replay.replaying import replay
from support.in_process import in_process  # noqa: F401
from support.onnx_graphs import matrices, save_graph, save_optimised

import onnxproof
from onnxproof.core.errors import GraphError, OnnxproofError
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.inspection import compared_numbers, default_inputs, random_nodes, stored_precision
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession

pytestmark = pytest.mark.usefixtures("in_process")

HEAD = "g (float[n, 64] x) => (float[n, 64] y)"
PRODUCT = HEAD + " { y = MatMul(x, W) }"
WEIGHTS = matrices(W=(64, 64))
LOCAL = '"" : 17, "local" : 1'
FUNCTION = '<domain: "local", opset_import: ["" : 16, "local" : 1]>'
NEWEST = onnx.defs.onnx_opset_version()


def verify(original, candidate, **options):
    return onnxproof.verify(original, candidate, **{"budget": 0, "diagnose": False} | options)


def edited(path, **fields):
    model = onnx.load(path)
    model.MergeFrom(onnx.ModelProto(**fields))
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    return save_graph(tmp_path_factory.mktemp("product") / "product.onnx", PRODUCT, WEIGHTS)


def test_dropout_two_functions_deep_is_found(product, tmp_path):
    text = f"""{HEAD} {{ m = MatMul(x, W) y = local.Outer(m) }}
    {FUNCTION} Outer (a) => (b) {{ b = local.Inner(a) }}
    {FUNCTION} Inner <ratio: float = 0.5> (a) => (b) {{
        share = Constant<value_float: float = @ratio>()
        training = Constant<value = bool {{1}}>()
        dropped = Dropout(a, share, training)
        b = Identity(dropped)
    }}"""
    report = verify(product, save_graph(tmp_path / "b.onnx", text, WEIGHTS, LOCAL))
    assert report.verdict == "fail"
    assert any("dropout left on" in finding.message for finding in report.findings)


def test_a_function_shows_its_precision_numbers_and_random_nodes(tmp_path):
    text = f"""{HEAD} {{ y = local.Block(x, W) }}
    {FUNCTION} Block (a, w) => (b) {{
        half = Cast<to = 10>(a)
        product = MatMul(half, w)
        wide = Cast<to = 1>(product)
        noise = RandomNormalLike(wide)
        limit = Constant<value_float = 77.0>()
        b = Min(noise, limit)
    }}"""
    graph = read_graph(save_graph(tmp_path / "a.onnx", text, {"W": WEIGHTS["W"].astype(np.float16)}, LOCAL))
    assert (stored_precision([graph]).precision, compared_numbers([graph])) == ("fp16", {77})
    assert [node.split()[0] for node in random_nodes(graph)] == ["RandomNormalLike"]
    assert graph.stored["W"].mapped().shape == (64, 64)


def test_a_function_that_calls_itself_is_invalid(tmp_path):
    text = f"{HEAD} {{ y = local.Again(x) }} {FUNCTION} Again (a) => (b) {{ b = local.Again(a) }}"
    with pytest.raises(GraphError, match="a function that is invalid"):
        read_graph(save_graph(tmp_path / "a.onnx", text, opsets=LOCAL))


def test_noise_is_measured_in_functions_and_at_new_opsets(product, tmp_path):
    def noise(original):
        report = verify(original, product)
        assert report.verdict == "pass", report.reason
        return report.cases[0].measurements[0].noise

    function = '<domain: "local", opset_import: ["" : 22]> Product (a, w) => (b) { b = MatMul(a, w) }'
    text = f"{HEAD} {{ y = local.Product(x, W) }} {function}"
    assert noise(save_graph(tmp_path / "a.onnx", text, WEIGHTS, '"" : 22, "local" : 1')) == pytest.approx(
        noise(product), rel=0.4
    )


@pytest.mark.parametrize(
    ("dtype", "precision", "name"),
    [
        (ml_dtypes.float8_e4m3fn, "int8", "float8e4m3fn"),
        (ml_dtypes.float4_e2m1fn, "q4", "float4e2m1"),
        (ml_dtypes.float6_e2m3fn, "q4", "float6e2m3"),
        (ml_dtypes.int2, "q4", "int2"),
        (np.int16, "int8", "int16"),
        (np.uint8, "int8", "int8"),
    ],
)
def test_narrow_weights_are_read_and_count_as_quantised(tmp_path, dtype, precision, name):
    text = HEAD + " { W = DequantizeLinear(Q, scale) y = MatMul(x, W) }"
    graph = read_graph(save_graph(tmp_path / "a.onnx", text, {"Q": np.ones((64, 512), dtype), "scale": 0.1}))
    stored = stored_precision([graph])
    assert (stored.precision, stored.stored_as, list(graph.stored)) == (precision, name, ["Q"])


@pytest.mark.parametrize(
    ("text", "opsets", "ir_version", "cause"),
    [
        (PRODUCT, f'"" : {NEWEST + 5}', 8, f"the graph has {NEWEST + 5}. Upgrade the runtime"),
        (PRODUCT, '"" : 17, "ai.onnx.ml" : 40', 8, "opsets of ai.onnx.ml up to"),
        (PRODUCT, '"" : 17', onnx.IR_VERSION + 5, f"IR version {onnx.IR_VERSION + 5}. Upgrade the runtime"),
        (HEAD + " { y = acme.Product(x, W) }", '"" : 17, "acme" : 1', 8, "Product of acme"),
        (HEAD + " { h = Cast<to = 16>(x) s = Hardmax(h) y = Cast<to = 1>(s) }", '"" : 17', 8, "Hardmax.*Upgrade"),
    ],
    ids=["opset", "another domain's opset", "IR version", "custom operator", "no kernel"],
)
def test_a_limit_of_the_runtime_is_inconclusive(product, tmp_path, text, opsets, ir_version, cause):
    path = edited(save_graph(tmp_path / "b.onnx", text, WEIGHTS, opsets), ir_version=ir_version)
    for report in (verify(product, path), verify(path, product)):
        assert (report.verdict, report.checks[0].obstacle, report.findings) == ("inconclusive", "runtime", ())
        assert re.search(cause, report.reason)


@pytest.mark.parametrize("opsets", ['"" : 17', f'"" : {NEWEST}'])
@pytest.mark.parametrize(("body", "cause"), [("y = MatMul(x, absent)", "absent"), ("y = Not(x)", "tensor\\(float\\)")])
def test_an_invalid_graph_fails_at_any_opset_with_its_cause(product, tmp_path, opsets, body, cause):
    path = save_graph(tmp_path / ("long" * 50 + ".onnx"), f"{HEAD} {{ {body} }}", opsets=opsets)
    report = verify(product, path)
    assert (report.verdict, report.findings[0].kind) == ("fail", "invalid_graph")
    assert re.search(cause, report.reason)
    with pytest.raises(OnnxproofError, match="cannot load the original"):
        verify(path, product)


def test_a_random_length_is_inconclusive_and_a_wrong_fixed_shape_fails(tmp_path):
    text = """g (float[n, 4] x) => (float[?, ?] y) {
        drawn = RandomUniformLike<low = 1.0, high = 5000.0>(one)
        count = Cast<to = 7>(drawn)
        times = Concat<axis = 0>(once, count)
        y = Tile(x, times)
    }"""
    path = save_graph(tmp_path / "a.onnx", text, {"one": [1.0], "once": [1]})
    report = verify(path, path)
    assert (report.verdict, "RandomUniformLike at drawn" in report.reason) == ("inconclusive", True)
    noisy = save_graph(tmp_path / "b.onnx", "g (float[n, 4] x) => (float[n, 4] y) { y = RandomUniformLike(x) }")
    assert verify(noisy, path).findings[0].kind == "shape"


def test_a_lost_default_input_is_reported_and_lost_weights_are_not(product, tmp_path):
    body = "=> (float[n, 64] y) { m = MatMul(x, W) y = Div(m, temperature) }"
    weights = WEIGHTS | {"temperature": 1.0}
    original = save_graph(
        tmp_path / "a.onnx", f"g (float[n, 64] x, float temperature, float[64, 64] W) {body}", weights
    )
    assert default_inputs(read_graph(original)) == ["temperature"]
    report = verify(original, product)
    assert report.verdict == "pass"
    assert [each.what for each in report.untested if "it is gone" in each.why] == ["the input temperature"]


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", "bfloat16"), ("float8e5m2", "float8_e5m2"), ("int4", "int4")])
def test_narrow_inputs_and_outputs_are_compared(tmp_path, name, dtype):
    code = onnx.TensorProto.DataType.Value(name.upper())

    def save(file, operator):
        body = f"wide = Cast<to = 1>(x) changed = {operator}(wide) y = Cast<to = {code}>(changed)"
        return edited(
            save_graph(tmp_path / file, f"g ({name}[n] x) => ({name}[n] y) {{ {body} }}", opsets='"" : 21'),
            ir_version=10,
        )

    original = save("a.onnx", "Neg")
    (result,) = OnnxRuntimeSession(original).run(["y"], {"x": np.array([1, -2, 3], dtype)})
    assert (result.dtype, result.astype(float).tolist()) == (np.dtype(dtype), [-1, 2, -3])
    assert verify(original, original).verdict == "pass"
    assert verify(original, save("b.onnx", "Abs")).verdict == "fail"


def test_a_mix_that_the_binding_cannot_return_is_inconclusive(tmp_path):
    text = "g (float[3] x) => (bfloat16[3] y, string[3] words) { y = Cast<to = 16>(x) words = Cast<to = 8>(x) }"
    path = save_graph(tmp_path / "a.onnx", text)
    report = verify(path, path)
    assert (report.verdict, "Python binding" in report.reason) == ("inconclusive", True)


def test_the_runtimes_own_format(product, tmp_path):
    right = save_optimised(product, tmp_path / "right.ort")
    assert verify(product, right).verdict == "pass"
    other = save_graph(tmp_path / "b.onnx", PRODUCT, {"W": WEIGHTS["W"].T})
    assert verify(other, right).verdict == "fail"
    right.write_bytes(right.read_bytes()[:-500])
    assert verify(product, right).findings[0].kind == "invalid_graph"


def test_a_folder_whose_name_is_not_utf_8(product, tmp_path):
    folder = tmp_path / os.fsdecode("modèles".encode("latin-1"))
    folder.mkdir()
    data = tmp_path / "model.onnx_data"
    onnx.save(onnx.load(product), tmp_path / "model.onnx", save_as_external_data=True, location=data.name)
    for name in ("model.onnx", data.name):
        (tmp_path / name).rename(folder / name)
    reports = [tmp_path / f"report.{suffix}" for suffix in ("json", "html", "md", "xml")]
    assert verify(folder, folder / "model.onnx", report=reports, save_cases=folder / "cases").verdict == "pass"
    assert replay(folder / "cases").verdict == "pass"


def test_a_single_string_and_the_hop_of_an_stft_are_inputs_like_any(tmp_path):
    joined = save_graph(tmp_path / "a.onnx", "g (string x) => (string y) { y = StringConcat(x, x) }", {}, '"" : 20')
    assert verify(joined, joined, inputs=[{"x": np.array("cat", object)}]).verdict == "pass"
    text = 'g (float[1, 64, 1] x, int64 hop) => (float[1, n, 9, 2] y) { y = STFT(x, hop, "", size) }'
    framed = save_graph(tmp_path / "b.onnx", text, {"size": 16})
    assert verify(framed, framed).verdict == "pass"
