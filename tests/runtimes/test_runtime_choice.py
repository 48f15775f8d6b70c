"""--runtime, --provider and --device."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.onnx_graphs import save_encoder, save_graph

import onnxproof
from onnxproof.core.errors import MissingExtraError, OnnxproofError
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.providers import Provider, choose_provider, imported_onnxruntime
from onnxproof.runtimes.registry import RunOptions, choose_runtimes
from onnxproof.runtimes.session import CheckedSession

_PLUGIN = """
import numpy as np

class Sloppy:
    def __init__(self, path):
        pass

    def run(self, outputs, feeds):
        return [np.tanh(feeds["x"]) * np.float32(1.001)]

class Lacking(Sloppy):
    def run(self, outputs, feeds):
        raise NotImplementedError("no Tanh")
"""


@pytest.fixture
def tanh(tmp_path):
    return save_graph(tmp_path / "tanh.onnx", "g (float[n, 4] x) => (float[n, 4] y) { y = Tanh(x) }")


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    info = tmp_path / "site" / "toy_runtimes-1.2.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-runtimes\nVersion: 1.2\n")
    points = ("sloppy = toy_runtimes:Sloppy", "lacking = toy_runtimes:Lacking", "absent = toy_runtimes:Absent")
    (info / "entry_points.txt").write_text("\n".join(("[onnxproof.runtimes]", *points)))
    (info.parent / "toy_runtimes.py").write_text(_PLUGIN)
    monkeypatch.syspath_prepend(info.parent)


def test_a_right_graph_passes_on_all_three_and_leaves_no_trace(tmp_path, monkeypatch):
    path, home = save_encoder(tmp_path / "a.onnx"), tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("CI", raising=False)
    names = ["onnxruntime", "reference", "openvino"]
    report = onnxproof.verify(path, path, runtime=names, budget=10)
    assert report.verdict == "pass", report.reason
    assert [each.runtime for each in report.cases[0].measurements] == names
    assert [(each["name"], bool(each["version"])) for each in report.options["runtimes"]] == [(n, True) for n in names]
    assert report.options["runtimes"][0]["provider"] == "CPUExecutionProvider"
    assert any(each.what.endswith("on reference") for each in report.untested)
    assert not list(home.iterdir())


@pytest.mark.parametrize("runtime", ["reference", "openvino"])
def test_a_missing_operator_is_not_the_graphs_fault(tmp_path, runtime):
    text = "g (float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.Inverse(x) }"
    path = save_graph(tmp_path / "a.onnx", text, opsets='"" : 17, "com.microsoft" : 1')
    report = onnxproof.verify(path, path, runtime=runtime)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert f"{runtime} lacks an operator" in report.reason


def test_a_graph_that_no_runtime_loads_fails(tanh, tmp_path):
    wrong = save_graph(tmp_path / "b.onnx", "g (float[n, 4] x) => (float[n, 4] y) { y = Nonsense(x) }")
    report = onnxproof.verify(tanh, wrong, runtime="reference")
    assert (report.verdict, report.findings[0].kind) == ("fail", "invalid_graph")


def test_an_added_runtime_is_blamed_for_its_own_fault(tanh, plugin):
    report = onnxproof.verify(tanh, tanh, runtime=["sloppy", "lacking", "onnxruntime"], budget=0)
    (finding,) = report.findings
    assert (finding.kind, finding.runtime, finding.route, finding.stage) == (
        "tolerance",
        "sloppy",
        "tanh.onnx",
        "runtime",
    )
    assert finding.message.startswith("On sloppy: ")
    assert finding.message.endswith("agrees on onnxruntime.")
    assert any("no Tanh" in each.why for each in report.untested)
    assert report.options["runtimes"][0] == {"name": "sloppy", "package": "toy-runtimes", "version": "1.2"}


def test_an_added_runtime_that_does_not_load_is_refused_first(plugin):
    with pytest.raises(OnnxproofError, match="absent cannot be loaded from toy_runtimes:Absent"):
        onnxproof.verify("no/such/model", "no/such/graph", runtime="absent")


class _Giving:
    def __init__(self, result):
        self.run = lambda outputs, feeds: result


class _TakingNothing:
    def run(self):
        return []


@pytest.mark.parametrize(
    ("session", "complaint"),
    [
        (object(), "no method run"),
        (_TakingNothing(), "cannot be called"),
        (_Giving({"y": np.ones(1)}), "gave a dict"),
        (_Giving([]), "0 arrays for 1 outputs"),
        (_Giving([[1.0]]), "gave a list for y"),
    ],
)
def test_the_contract_is_enforced(session, complaint):
    with pytest.raises(OnnxproofError, match=f"toy breaks the contract.*{complaint}"):
        CheckedSession("toy", lambda path: session, Path("a.onnx")).run(["y"], {})


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (RunOptions(["refrence"]), "Did you mean reference"),
        (RunOptions(["slopy"]), "Did you mean sloppy"),
        (RunOptions(provider="cudda"), "Did you mean cuda"),
        (RunOptions(device="gpu"), "Unknown device 'gpu'"),
        (RunOptions(provider="cpu", device="cuda:1"), "contradicts"),
    ],
)
def test_bad_choices(plugin, options, complaint):
    with pytest.raises(OnnxproofError, match=complaint):
        choose_runtimes(options)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(MissingExtraError, match=r"onnxproof\[openvino\]"):
        choose_runtimes(RunOptions(["openvino"]))


def _pretend_providers(monkeypatch, *names):
    providers = [f"{name}ExecutionProvider" for name in names]
    monkeypatch.setattr(imported_onnxruntime(), "get_available_providers", lambda: providers)


def test_provider_names_and_devices(monkeypatch):
    _pretend_providers(monkeypatch, "Tensorrt", "CUDA", "CPU")
    assert {choose_provider(name, None).name for name in ("cpu", "CPUExecutionProvider")} == {"CPUExecutionProvider"}
    assert choose_provider("tensor", "cuda:1") == Provider("TensorrtExecutionProvider", 1)
    assert choose_provider(None, "cuda:2").options == {"use_tf32": "0", "device_id": "2"}
    with pytest.raises(OnnxproofError, match="Add --runtime onnxruntime"):
        choose_runtimes(RunOptions(["reference"], device="cuda"))


@pytest.mark.parametrize("command", [onnxproof.export, onnxproof.verify])
def test_a_missing_provider_is_refused_before_the_model_is_looked_for(monkeypatch, tmp_path, command):
    _pretend_providers(monkeypatch, "CPU")
    with pytest.raises(OnnxproofError, match="has no CUDAExecutionProvider"):
        command(tmp_path / "absent", tmp_path / "out", device="cuda")


def test_a_provider_that_does_not_start_is_refused_before_the_model_is_looked_for(monkeypatch, tmp_path):
    _pretend_providers(monkeypatch, "Rknpu", "CPU")
    with pytest.raises(OnnxproofError, match="RknpuExecutionProvider"):
        onnxproof.verify(tmp_path / "absent", tmp_path / "out", provider="rknpu")


class _FallingSession:
    """Loads on CUDA, and is on the CPU after a run."""

    def __init__(self, *arguments, **options):
        self.providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]

    def get_provider_graph_assignment_info(self):
        return [SimpleNamespace(ep_name=self.providers[0], get_nodes=lambda: ["Tanh"])]

    def get_outputs(self):
        return []

    def get_providers(self):
        return self.providers

    def disable_fallback(self):
        pass

    def run(self, outputs, feeds):
        self.providers = self.providers[1:]


def test_falling_back_in_a_run_is_refused(monkeypatch, tanh):
    monkeypatch.setattr(imported_onnxruntime(), "InferenceSession", _FallingSession)
    session = OnnxRuntimeSession(tanh, Provider("CUDAExecutionProvider"))
    with pytest.raises(OnnxproofError, match="fell back from CUDAExecutionProvider to CPUExecutionProvider"):
        session.run(["y"], {})


def test_a_provider_that_takes_no_node_is_refused(monkeypatch, tanh):
    monkeypatch.setattr(_FallingSession, "get_provider_graph_assignment_info", list)
    monkeypatch.setattr(imported_onnxruntime(), "InferenceSession", _FallingSession)
    with pytest.raises(OnnxproofError, match=r"takes no node of tanh\.onnx"):
        OnnxRuntimeSession(tanh, Provider("CUDAExecutionProvider"))
