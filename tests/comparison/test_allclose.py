import contextlib
import re
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from onnxproof.comparison.closeness import assert_allclose


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        assert_allclose(*arguments, **options)
    return str(caught.value)


def test_message_gives_count_worst_element_and_passing_tolerances():
    assert failure([[1.0, 2.01], [3.25, 4.0]], [[1.0, 2.0], [3.0, 4.0]], err_msg="logits", verbose=False) == (
        "Not equal to tolerance rtol=1e-07, atol=0\n"
        "logits\n"
        "Mismatched elements: 2 / 4 (50%)\n"
        "Worst at index [1, 0]: actual 3.25, desired 3.0\n"
        "Would pass with rtol=1e-07, atol=0.26 or with rtol=0.084, atol=0"
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64])
def test_advice_passes_and_is_not_much_too_loose(dtype):
    random = np.random.default_rng(0)
    desired = random.uniform(1, 2, 100_000)
    actual, desired = (desired + random.normal(0, 0.01, desired.shape)).astype(dtype), desired.astype(dtype)
    advice = re.findall(r"with rtol=(\S+), atol=(\S+)", failure(actual, desired))
    assert len(advice) == 2
    for rtol, atol in advice:
        assert_allclose(actual, desired, float(rtol), float(atol))
        failure(actual, desired, float(rtol) * 0.85, float(atol) * 0.85)


def test_no_rtol_is_advised_against_zero():
    assert failure([0.5], [0.0], verbose=False).endswith("Would pass with rtol=1e-07, atol=0.51")


def test_nan_is_worse_than_any_difference():
    actual = np.zeros(200_000)
    actual[[3, 100_000, 199_999]] = 9, np.nan, 99
    message = failure(actual, 0)
    assert "3 / 200000" in message
    assert "Worst at index [100000]: actual nan, desired 0" in message
    assert "No tolerance would pass" in message


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (2, 0, 1)])
def test_worst_index_is_in_the_callers_axes(axes):
    actual = np.zeros((50, 60, 70)).transpose(axes)
    actual[1, 2, 3], actual[41, 7, 33] = 1, 2
    for desired in (np.zeros_like(actual), np.zeros(actual.shape), 0):
        assert "Worst at index [41, 7, 33]: actual 2.0" in failure(actual, desired)


@pytest.mark.parametrize("shape", [(10**5,), (300, 300), (4,) * 8])
def test_message_stays_short(shape):
    message = failure(np.ones(shape), np.zeros(shape))
    assert "ACTUAL" in message
    assert len(message) < 1500


def test_shapes_and_strict_types():
    assert "(shapes (2,), (1,) mismatch)" in failure([1, 1], [1])
    assert "(shapes (2,), () mismatch)" in failure([1, 1], 1, strict=True)
    assert "(dtypes bfloat16, float32 mismatch)" in failure(ml_dtypes.bfloat16(1), np.float32(1), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_tensors_that_require_grad(dtype):
    values = [[1.0, -2.0], [0.5, 3.0]]
    tensor = torch.tensor(values, requires_grad=True).to(dtype)
    assert_allclose(tensor, values)
    assert_allclose(list(tensor), values)
    assert_allclose(tensor[1, 1], 3)
    assert "Worst at index [0, 1]: actual 0.5" in failure(tensor.T, values)


def test_sparse_and_conjugated_tensors():
    assert_allclose(torch.eye(2).to_sparse(), np.eye(2))
    assert_allclose(torch.tensor([1j]).conj(), [-1j])


def test_masked_bfloat16_skips_the_mask():
    values = np.array([1, 2], ml_dtypes.bfloat16)
    assert_allclose(np.ma.masked_array(values, mask=[0, 1]), [1, 5])
    failure(np.ma.masked_array(values, mask=[1, 0]), [1, 5])


def test_torch_is_not_imported():
    code = "import sys, onnxproof.comparison.closeness as m; m.assert_allclose(1, 1); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.copy(),
        lambda array: array + 1,
        lambda array: array * np.nan,
        lambda array: array.T + 1,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: (array + 1).astype(ml_dtypes.bfloat16),
        lambda array: np.float64(7),
    ],
    ids=["equal", "all wrong", "all NaN", "transposed", "strided", "bfloat16", "scalar"],
)
def test_extra_memory_is_less_than_a_byte_per_element(change):
    desired = np.ones((2048, 2048), np.float32)
    actual = change(desired)
    tracemalloc.start()
    with contextlib.suppress(AssertionError):
        assert_allclose(actual, desired)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < desired.size


@pytest.fixture
def model_path(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        classifier (float[1, 10] input) => (float[1, 2] output) {
            weights = Constant <value = float[10, 2] {1,0, 0,1, 0,0, 0,0, 0,0, 0,0, 0,0, 0,0, 0,0, 0,0}> ()
            logits = MatMul(input, weights)
            output = Softmax(logits)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_validating_model_outputs(model_path):
    sample = np.zeros((1, 10), np.float32)
    sample[0, 1] = np.log(9)
    outputs = ReferenceEvaluator(model_path).run(None, {"input": sample})
    expected = np.array([[0.1, 0.9]], dtype=np.float32)
    assert assert_allclose(outputs[0], expected, rtol=1e-5, atol=1e-6) is None
    assert "2 / 2" in failure(outputs[0], expected[:, ::-1], rtol=1e-5, atol=1e-6)


def test_comparing_two_runtimes(model_path):
    feed = {"input": np.random.default_rng(0).standard_normal((1, 10), dtype=np.float32)}
    reference = ReferenceEvaluator(model_path).run(None, feed)[0]
    optimized = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"]).run(None, feed)[0]
    options = {"rtol": 1e-5, "atol": 1e-6, "err_msg": "Optimized runtime output differs from reference"}
    assert_allclose(optimized, reference, **options)
    assert options["err_msg"] in failure(optimized + 1e-3, reference, **options)
