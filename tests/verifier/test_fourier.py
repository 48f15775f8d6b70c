"""The limits allow for the known error of ONNX Runtime's Fourier transforms, and for no more."""

import numpy as np
import pytest
import torch
from support.graphs import run_graph
from support.onnx_graphs import save_graph

import onnxproof

EPSILON = 2.0**-23


def spectrum(path, length, gain=1.0):
    text = f"""g (float[n, {length}] x) => (float[n, {length // 2 + 1}, 2] y) {{
        column = Unsqueeze(x, last) z = DFT<axis = 1, onesided = 1>(column) y = Mul(z, gain) }}"""
    return save_graph(path, text, {"last": [2], "gain": gain})


class Spectrum(torch.nn.Module):
    def forward(self, x):
        return torch.view_as_real(torch.fft.rfft(x))


@pytest.mark.parametrize("length", [12, 400, 4097])
def test_the_runtimes_error_is_within_what_the_limits_assume(tmp_path, length):
    x = np.random.default_rng(0).normal(size=(3, length)).astype(np.float32)
    actual = run_graph(spectrum(tmp_path / "model.onnx", length), x=x)["y"] @ [1, 1j]
    desired = np.fft.rfft(x.astype(np.float64))
    assert np.linalg.norm(actual - desired) <= 2 * length * EPSILON * np.linalg.norm(desired)


@pytest.mark.parametrize(
    ("length", "gain", "verdict"), [(400, 1, "pass"), (400, 1.001, "fail"), (512, 1.00002, "fail")]
)
def test_a_fault_beyond_that_error_fails(tmp_path, length, gain, verdict):
    path = spectrum(tmp_path / "model.onnx", length, float(gain))
    report = onnxproof.verify(Spectrum(), path, inputs=torch.randn(2, length), budget=0, diagnose=False)
    assert report.verdict == verdict, report.reason
    assert any("Fourier" in note for note in report.notes)


def test_a_product_may_replace_the_transform_of_an_onnx_original(tmp_path):
    basis = np.fft.rfft(np.eye(400))
    text = "g (float[n, 400] x) => (float[n, 201, 2] y) { flat = MatMul(x, basis) y = Reshape(flat, shape) }"
    product = save_graph(tmp_path / "b.onnx", text, {"basis": basis.view(float), "shape": [-1, 201, 2]})
    assert onnxproof.verify(spectrum(tmp_path / "a.onnx", 400), product, budget=0).verdict == "pass"
