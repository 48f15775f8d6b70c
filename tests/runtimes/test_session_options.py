"""--provider-option and --custom-ops."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from replay.replaying import replay
from support.onnx_graphs import save_graph

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.providers import imported_onnxruntime
from onnxproof.runtimes.registry import RunOptions, choose_runtimes
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.reporting import recorded_options


@pytest.fixture
def with_cuda(monkeypatch):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(imported_onnxruntime(), "get_available_providers", lambda: providers)


@pytest.mark.parametrize("given", [["use_tf32=1", "path=a=b"], {"use_tf32": 1, "path": "a=b"}])
def test_provider_options_reach_the_session_and_the_report(with_cuda, monkeypatch, tmp_path, given):
    def session(*arguments, providers, **options):
        raise MemoryError(providers)

    options = RunOptions(device="cuda:1", provider_options=given)
    monkeypatch.setattr(imported_onnxruntime(), "InferenceSession", session)
    with pytest.raises(MemoryError) as raised:
        OnnxRuntimeSession(
            save_graph(tmp_path / "a.onnx", "g (float x) => (float y) { y = Abs(x) }"),
            choose_runtimes(options)[0].provider,
        )
    assert raised.value.args[0] == [("CUDAExecutionProvider", {"use_tf32": "1", "device_id": "1", "path": "a=b"})]
    (record,) = recorded_options(CheckOptions(run=options))["runtimes"]
    assert record["provider_options"] == {"use_tf32": "1", "path": "a=b"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"provider_option": "a=1"}, "CPU provider would ignore"),
        ({"provider_option": ["a"], "device": "cuda"}, "Give KEY=VALUE"),
        ({"provider_option": {"device_id": 2}, "device": "cuda:1"}, "contradicts"),
        ({"custom_ops": "absent.so"}, "absent.so is no file"),
        ({"custom_ops": [__file__]}, "cannot use --custom-ops .*RegisterCustomOps"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_looked_for(with_cuda, tmp_path, options, complaint):
    with pytest.raises(OnnxproofError, match=complaint):
        onnxproof.verify(tmp_path / "absent", tmp_path / "absent.onnx", **options)


def test_custom_operators_run_in_the_original_and_in_the_graph(tmp_path):
    library = next(Path(find_spec("onnxruntime_extensions").origin).parent.glob("_extensions_pydll*.so"))
    text = "g (float[n] x) => (float[n] y) {{ below, above = ai.onnx.contrib.NegPos(x) y = Tanh({}) }}"
    opsets = '"" : 17, "ai.onnx.contrib" : 1'
    right, wrong = (save_graph(tmp_path / f"{x}.onnx", text.format(x), opsets=opsets) for x in ("above", "below"))
    options = {"custom_ops": library, "budget": 0, "diagnose": False}

    report = onnxproof.verify(right, right, save_cases=tmp_path / "cases", **options)
    assert report.verdict == "pass", report.reason
    assert report.options["custom_ops"][0]["path"] == str(library.resolve())
    assert replay(tmp_path / "cases", wrong, custom_ops=[library]).verdict == "fail"
    without = replay(tmp_path / "cases", right)
    assert (without.verdict, "--custom-ops" in without.reason) == ("inconclusive", True)
