"""What is said when the browser or onnxruntime-web is missing, and which copy of the latter is taken."""

import json
import sys

import numpy as np
import pytest
from browser.web_fixtures import ORT_WEB, fake_package
from support.in_process import in_process  # noqa: F401
from support.onnx_graphs import save_graph

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.core.report import BrowserRun, Timing
from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.graphs.wasm_limits import remarks_on_wasm
from onnxproof.runtimes.browser.installation import find_installation
from onnxproof.runtimes.browser.page import Page
from onnxproof.verifier.latency import remarks_on_speed


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    monkeypatch.setenv("CHROMIUM", sys.executable)
    return tmp_path


@pytest.mark.parametrize("command", [onnxproof.export, onnxproof.verify])
def test_what_is_missing_is_named_before_the_model_is_looked_for(project, monkeypatch, command):
    def refusal(**options):
        with pytest.raises(OnnxproofError) as raised:
            command(project / "absent", project / "out", **{"runtime": "wasm"} | options)
        return str(raised.value)

    assert "npm install onnxruntime-web" in refusal()
    assert "npm install --prefix" in refusal(ort_web=project)
    assert "Add --runtime wasm" in refusal(runtime=(), ort_web=project)
    package = fake_package(project / "node_modules" / "onnxruntime-web")
    monkeypatch.setenv("CHROMIUM", "no'such")
    assert "CHROMIUM is 'no'such'" in refusal()
    monkeypatch.delenv("CHROMIUM")
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert "apt-get install chromium" in refusal(runtime="webgpu")
    (package / "dist" / "ort.webgpu.min.mjs").unlink()
    assert "Upgrade it" in refusal()


def test_the_copy_that_transformers_js_imports_comes_first(project):
    modules = project / "node_modules"
    top = fake_package(modules / "onnxruntime-web", version="1")
    assert [find_installation("wasm", given).folder for given in (None, project, modules, top)] == [top] * 4
    fake_package(modules / "@huggingface/transformers/node_modules/onnxruntime-web", version="2")
    assert [find_installation("wasm", given).version for given in (None, top)] == ["2", "1"]


def test_a_browser_that_does_not_start_says_why(project, monkeypatch):
    script = project / "a browser"
    script.write_text(
        '#!/bin/sh\necho "[FATAL] No usable sandbox with $*" | sed "s/--headless.*--own/--own/"; echo bye\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CHROMIUM", f"'{script}' --own")
    with pytest.raises(OnnxproofError, match=r"No usable sandbox with --own .* --no-sandbox"):
        Page(find_installation("wasm", fake_package(project / "web")), "wasm", project)


def test_the_tests_use_the_version_that_transformers_js_does():
    def locked(folder):
        packages = json.loads((folder / "package-lock.json").read_text())["packages"]
        assert not any("resolved" in each for each in packages.values())
        return packages["node_modules/onnxruntime-web"]["version"]

    assert locked(ORT_WEB.parents[1]) == locked(ORT_WEB.parents[3] / "consumers")


def test_a_variant_that_is_slower_in_the_browser_gets_a_note():
    def run(milliseconds):
        timing = Timing(shapes={}, quartiles_ms=(milliseconds, milliseconds))
        return BrowserRun(runtime="wasm", browser="1", threads=1, latency_ms=milliseconds, timing=timing)

    assert "slower than float32 on wasm: 50.0 ms against 18.0 ms" in remarks_on_speed(run(50), run(18))[0]
    assert remarks_on_speed(run(15), run(18)) == []


@pytest.mark.parametrize(
    ("body", "layout", "remark"),
    [
        ("wide = Cast<to = 11>(x) sine = Sin(wide) y = Cast<to = 1>(sine)", "hub", "which lacks float64"),
        ("wide = Cast<to = 11>(x) sine = Sin(wide) y = Cast<to = 1>(sine)", "optimum", None),
    ],
)
def test_the_hub_layout_says_what_wasm_lacks_without_a_browser(tmp_path, in_process, body, layout, remark):  # noqa: F811
    path = save_graph(tmp_path / "model.onnx", f"g (float[n] x) => (float[n] y) {{ {body} }}")
    report = onnxproof.compress(path, tmp_path / "out", layout=layout, optimize="O1", budget=0)
    assert [remark in note for note in report.checks[-1].notes if "wasm" in note] == [True] * bool(remark)


def test_files_beyond_the_memory_of_webassembly_get_a_note(tmp_path):
    path = save_graph(tmp_path / "a.onnx", "g (float[n] x) => (float[n] y) { y = Mul(x, w) }", {"w": np.ones(1)})
    bundle = Bundle(tmp_path, (GraphSet.of(path),))
    assert remarks_on_wasm(bundle) == []
    with path.open("r+b") as sparse:
        sparse.truncate(5 * 10**9)
    assert "it has 5.0 GB" in remarks_on_wasm(bundle)[0]
    path.unlink()
