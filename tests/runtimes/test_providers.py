"""Accelerators, with stand-ins for their libraries and devices."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from replay.replaying import VERSION_1, replay
from support.onnx_graphs import save_graph

from onnxproof.core.errors import OnnxproofError
from onnxproof.processes.hosts import ThisProcess
from onnxproof.runtimes import providers
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.providers import Provider, choose_provider, imported_onnxruntime

ACME = "AcmeExecutionProvider"


@pytest.fixture
def graph(tmp_path):
    return save_graph(tmp_path / "a.onnx", "g (float[4] x) => (float[4] y) { a = Tanh(x) b = Exp(a) y = Sin(b) }")


@pytest.fixture
def events(monkeypatch):
    """What ONNX Runtime is asked. It runs everything on the CPU, and says that Acme took all but the first node."""
    library, seen = imported_onnxruntime(), []

    class Session(library.InferenceSession):
        def __init__(self, model, options, providers, **_):
            seen.append(("session", providers, os.environ.get("NVIDIA_TF32_OVERRIDE")))
            self.asked = providers[0][0] if providers else ACME
            super().__init__(model, options, providers=["CPUExecutionProvider"])

        def get_providers(self):
            return [self.asked]

        def get_provider_graph_assignment_info(self):
            first, *rest = super().get_provider_graph_assignment_info()
            return [first, *(SimpleNamespace(ep_name=self.asked, get_nodes=each.get_nodes) for each in rest)]

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(library, "InferenceSession", Session)
    monkeypatch.setattr(library, "preload_dlls", lambda: seen.append("preload"))
    monkeypatch.setattr(library, "register_execution_provider_library", lambda _, path: seen.append(path))
    monkeypatch.setattr(library.SessionOptions, "add_provider_for_devices", lambda _, *given: seen.append(given))
    return seen


@pytest.fixture
def acme(tmp_path, monkeypatch):
    code = f"get_library_path = lambda: 'libacme.so'\nget_ep_name = lambda: {ACME!r}"
    (tmp_path / "onnxruntime_ep_acme.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    providers._register.cache_clear()


def test_cuda_from_pip_is_loaded_first_and_tensorrt_keeps_all_bits(graph, events):
    OnnxRuntimeSession(graph, Provider("TensorrtExecutionProvider"))
    assert events == ["preload", ("session", [("TensorrtExecutionProvider", {})], "0")]


def test_the_user_may_ask_for_tf32_again():
    assert Provider("CUDAExecutionProvider", given=(("use_tf32", "1"),)).settings == {
        "provider_options": {"use_tf32": "1"}
    }


def test_a_plug_in_is_registered_once_and_its_share_is_told(graph, events, acme, monkeypatch):
    devices = [SimpleNamespace(ep_name=name) for name in ("CPUExecutionProvider", ACME)]
    monkeypatch.setattr(imported_onnxruntime(), "get_ep_devices", lambda: devices)
    _, session = (OnnxRuntimeSession(graph, choose_provider("acme", None)) for _ in range(2))
    assert events == ["libacme.so", *[(devices[1:], {}), ("session", None, None)] * 2]
    assert session.run(["y"], {"x": np.zeros(4, np.float32)})[0] == pytest.approx([np.sin(1)] * 4)
    assert session.remark == f"{ACME} took 2 of the 3 nodes of a.onnx, and left 1 to the CPU: Tanh."


def test_a_plug_in_without_its_device_is_refused(graph, events, acme):
    with pytest.raises(OnnxproofError, match="onnxruntime_ep_acme finds no device"):
        OnnxRuntimeSession(graph, choose_provider("acme", None))


def test_the_report_has_the_share_and_the_settings(events, monkeypatch):
    monkeypatch.setattr(imported_onnxruntime(), "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxproof.runtimes.readiness._require_start", lambda *_: None)
    monkeypatch.setattr("onnxproof.verifier.candidate_runs.Child", lambda runner, effort: ThisProcess(runner()))
    report = replay(VERSION_1 / "cases", device="cuda")
    assert report.options["runtimes"][0]["provider_options"] == {"use_tf32": "0"}
    assert sum("nodes of model.onnx, and left 1 to the CPU" in note for note in report.notes) == 1
