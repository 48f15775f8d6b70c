"""--runtime wasm and webgpu, in a real Chromium. Without it or onnxruntime-web these fail; they never skip."""

import socket
from contextlib import ExitStack
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import onnx
import psutil
import pytest
from browser.web_fixtures import ORT_WEB, fake_package, shared_pages
from replay.replaying import replay
from support.in_process import in_process  # noqa: F401
from support.onnx_graphs import matrices, save_decoder, save_graph

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.core.folders import scratch_folder
from onnxproof.graphs import browser_stepper, stepper
from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.graphs.wasm_limits import remarks_on_wasm
from onnxproof.processes.hosts import ThisProcess
from onnxproof.processes.messages import OutOfMemoryError, WorkError
from onnxproof.runtimes import readiness
from onnxproof.runtimes.browser.installation import find_installation
from onnxproof.runtimes.browser.page import Page
from onnxproof.runtimes.session import UnsupportedError
from onnxproof.views.markdown import markdown_text

pytestmark = pytest.mark.browser

QUICK = {"ort_web": ORT_WEB, "budget": 0, "diagnose": False}
CONTRIB = '"" : 21, "com.microsoft" : 1'
LAYER = """g (float[4, 8] x) => (float[4, 8] y) {
    product = MatMul(x, w)
    rounded = Softplus(product)
    y = Add(rounded, x)
}"""


@pytest.fixture(scope="module")
def page_on():
    with scratch_folder() as scratch, ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for name in ("DISPLAY", "WAYLAND_DISPLAY"):  # then the adapter is SwiftShader on every machine
            patch.delenv(name, raising=False)
        yield shared_pages(scratch, stack)


@pytest.fixture
def in_shared_pages(page_on, monkeypatch, in_process):  # noqa: F811
    def page(installation, backend, scratch):
        page_on(backend)._placements.clear()
        return page_on(backend)

    monkeypatch.setattr(stepper, "_MOST_TIMED_RUNS", 3)
    monkeypatch.setattr(browser_stepper, "Page", page)
    monkeypatch.setattr(readiness, "Page", page)
    monkeypatch.setattr(readiness, "Child", lambda factory, *arguments: ThisProcess(factory(*arguments)))


def save_layer(folder, scale=1.0):
    folder.mkdir()
    path = save_graph(folder / "layer.onnx", LAYER, {"w": scale * matrices(w=(8, 8))["w"]})
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="a b#?.data", size_threshold=0)
    return path


@pytest.mark.parametrize("runtime", ["wasm", "webgpu"])
def test_a_right_graph_passes_and_a_planted_fault_fails(in_shared_pages, tmp_path, runtime):
    right, wrong = save_layer(tmp_path / "right"), save_layer(tmp_path / "wrong", 1.001)
    report = onnxproof.verify(right, right, runtime=runtime, save_cases=tmp_path / "cases", **QUICK)
    assert report.verdict == "pass", report.reason
    (run,) = report.checks[0].browsers
    assert (run.runtime, bool(run.adapter), run.latency_ms is None) == (runtime, runtime == "webgpu", False)
    assert report.options["runtimes"][0]["package"] == "onnxruntime-web"
    assert f"{runtime} in Chromium {run.browser}" in markdown_text(report).replace("\\", "")

    replayed = replay(tmp_path / "cases", wrong, runtimes=[runtime], ort_web=ORT_WEB)
    assert [(each.kind, each.runtime) for each in replayed.findings] == [("tolerance", runtime)]


def test_the_coarse_sine_of_a_gpu_in_software_is_left_out_or_else_blamed_on_it(in_shared_pages, tmp_path):
    """Only a node with a name can be kept off the GPU."""
    named = save_graph(tmp_path / "a.onnx", "g (float[4, 8] x) => (float[4, 8] y) { [wave] y = Sin(x) }")
    report = onnxproof.verify(named, named, runtime="webgpu", **QUICK)
    assert report.verdict == "pass", report.reason
    assert "Sin and Cos on WebGPU" in [each.what for each in report.untested]

    unnamed = save_graph(tmp_path / "b.onnx", "g (float[4, 8] x) => (float[4, 8] y) { y = Sin(x) }")
    report = onnxproof.verify(unnamed, unnamed, runtime=["wasm", "webgpu"], **QUICK)
    assert [(each.runtime, each.stage) for each in report.findings] == [("webgpu", "runtime")]
    assert report.reason.endswith("The same graph agrees on wasm.")


def test_a_fault_in_the_cache_shows_at_the_second_step(in_shared_pages, tmp_path):
    right, wrong = save_decoder(tmp_path / "a.onnx"), save_decoder(tmp_path / "b.onnx", "Identity(new)")
    report = onnxproof.verify(right, right, runtime="wasm", **QUICK)
    assert report.verdict == "pass", report.reason
    assert report.checks[0].browsers[0].timing.steps
    (finding,) = onnxproof.verify(right, wrong, runtime="wasm", **QUICK).findings
    assert (finding.runtime, finding.step) == ("wasm", 1)


def test_the_nodes_that_fall_back_to_the_cpu_are_named(page_on, tmp_path):
    text = "g (float[n, 8] x) => (float y) { product = MatMul(x, w) [odd] y = Det(product) }"
    page = page_on("webgpu")
    page.load(save_graph(tmp_path / "det.onnx", text, matrices(w=(8, 8))))
    placement = page.record.placements[-1]
    assert (placement.graph, placement.on_cpu, placement.cpu_nodes) == ("det.onnx", 1, {"Det": ("odd",)})
    assert placement.on_gpu >= 1


def test_float16_without_shader_f16_is_refused_before_the_original_is_loaded(in_shared_pages, tmp_path):
    text = "g (float16[n, 8] x) => (float16[n, 8] y) { y = MatMul(x, w) }"
    path = save_graph(tmp_path / "half.onnx", text, {"w": np.eye(8, dtype=np.float16)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxproof.workflows.reporting.open_network", None)
        with pytest.raises(OnnxproofError, match="lacks shader-f16"):
            onnxproof.export(tmp_path / "absent", tmp_path / "out", quantize="q4f16", runtime="webgpu", **QUICK)
        with pytest.raises(OnnxproofError, match="lacks shader-f16"):
            onnxproof.verify(path, path, runtime="webgpu", **QUICK)


@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("float16", np.array([[1.5, -0.0, np.inf]], np.float16)),
        ("int64", np.array([[-(2**62), 3]])),
        ("bool", np.array([[True], [False]])),
        ("uint8", np.zeros((0, 3), np.uint8)),
        ("string", np.array([["é", ""]], object)),
    ],
)
def test_tensors_come_back_as_they_went(page_on, tmp_path, kind, array):
    text = f"g (int8 odd, {kind}[a, b] x) => (int8 same, {kind}[a, b] y) {{ same = Identity(odd) y = Identity(x) }}"
    session = page_on("wasm").load(save_graph(tmp_path / "a.onnx", text))
    same, result = session.run(["same", "y"], {"odd": np.array(-3, np.int8), "x": array})
    np.testing.assert_array_equal(same, np.array(-3, np.int8), strict=True)
    np.testing.assert_array_equal(result, array, strict=True)


@pytest.mark.parametrize(
    ("body", "lacking"),
    [
        ("wide = Cast<to = 11>(x) root = Sqrt(wide) y = Cast<to = 1>(root)", "float64"),
        ("half = Cast<to = 16>(x) y = Cast<to = 1>(half)", "bfloat16"),
        ("short = Cast<to = 5>(x) y = Cast<to = 1>(short)", "int16"),
        ("y = ai.onnx.ml.Binarizer(x)", "Binarizer"),
        ("ids = Cast<to = 7>(x) y = com.microsoft.GatherBlockQuantized<bits = 8>(table, ids, scales)", "GatherBlock"),
    ],
)
def test_what_is_said_not_to_load_on_wasm_does_not(page_on, tmp_path, body, lacking):
    weights = {"table": np.zeros((4, 128), np.uint8), "scales": np.ones((4, 1))} if "table" in body else {}
    text = f"g (float[n] x) => (float[{'n, 128' if weights else 'n'}] y) {{ {body} }}"
    path = save_graph(tmp_path / "a.onnx", text, weights, CONTRIB + ', "ai.onnx.ml" : 1')
    (remark,) = remarks_on_wasm(Bundle(tmp_path, (GraphSet.of(path),)))
    assert "does not load on wasm" in remark
    assert lacking in remark
    with pytest.raises(WorkError, match=r"Could not find an implementation|No Op registered|Type Error"):
        page_on("wasm").load(path)


def test_a_graph_that_only_the_browser_refuses_is_inconclusive(in_shared_pages, page_on, tmp_path):
    text = "g (float[n] x) => (float[n] y) { wide = Cast<to = 11>(x) sine = Sin(wide) y = Cast<to = 1>(sine) }"
    path = save_graph(tmp_path / "a.onnx", text)
    report = onnxproof.verify(path, path, runtime="wasm", **QUICK)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert "wasm lacks an operator of a.onnx, which ONNX Runtime loads" in report.reason

    sequence = save_graph(tmp_path / "b.onnx", "g (float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }")
    with pytest.raises(UnsupportedError, match="cannot pass y"):
        page_on("wasm").load(sequence)


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "layout"), [("wasm", "hub"), ("wasm", "genai"), ("webgpu", "hub")])
def test_an_exported_decoder_passes_with_external_data(in_shared_pages, tmp_path, monkeypatch, runtime, layout):
    import transformers as tf
    from support.tiny_models import LLAMA, randomised

    sizes = LLAMA | {"head_dim": 16, "num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2}
    llama = randomised(tf.LlamaForCausalLM, tf.LlamaConfig(**sizes))
    monkeypatch.setenv("FORCE_ONNX_EXTERNAL_DATA", "1")
    report = onnxproof.export(llama, tmp_path / "out", layout=layout, runtime=runtime, **QUICK)
    assert report.verdict == "pass", report.reason
    assert any(name.endswith(".onnx_data") for name in report.checks[0].files)
    assert any(len(case.steps) > 1 and case.measurements[0].runtime == runtime for case in report.cases)


def test_a_run_in_child_processes_leaves_nothing_behind(tmp_path, monkeypatch):
    right, wrong, home = save_layer(tmp_path / "right"), save_layer(tmp_path / "wrong", 1.001), tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MARK", str(tmp_path))
    monkeypatch.chdir(ORT_WEB.parents[1])
    report = onnxproof.verify(right, wrong, runtime="wasm", budget=0, diagnose=False)
    assert ("tolerance", "wasm") in [(each.kind, each.runtime) for each in report.findings]
    processes = psutil.process_iter(["environ", "name"])
    ours = [
        x for x in processes if "chrom" in x.info["name"] and (x.info["environ"] or {}).get("MARK") == str(tmp_path)
    ]
    assert psutil.wait_procs(ours, timeout=30)[1] == []
    assert list(home.iterdir()) == []


def test_the_page_reaches_only_its_own_server_which_answers_no_one_else_and_notices_its_death(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other, scratch_folder() as scratch:
        address = f"http://127.0.0.1:{other.getsockname()[1]}"
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, address)
        module = f"await fetch('{address}').catch(() => 0); export const env = {{wasm: {{}}, webgpu: {{}}}};"
        page = Page(find_installation("wasm", fake_package(tmp_path / "web", module)), "wasm", scratch)
        try:
            other.setblocking(False)
            with pytest.raises(BlockingIOError):
                other.accept()
            entrance = urlsplit(page._server.entrance)
            for path in (entrance.path, "/page.html", f"{page._server.root}ort/../package.json"):
                connection = HTTPConnection(entrance.netloc)
                connection.request("GET", path)
                assert connection.getresponse().status == 404
                connection.close()
            for process in psutil.Process(page._chromium._process.pid).children(recursive=True):
                if "--type=renderer" in " ".join(process.cmdline()):
                    process.kill()
            with pytest.raises(OutOfMemoryError, match="the page died"):
                page.run("any", [], {})
        finally:
            page.close()
