"""The audit and the float twin as `verify` gives them, against originals that are ONNX themselves."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat
from support.graph_edits import edited, rewrite_output
from support.onnx_graphs import matrices, save_graph
from support.quantisers import change_tensor, dynamic, in_blocks, static

import onnxproof
from onnxproof.views.markdown import markdown_text

WEIGHTS = matrices(up=(64, 96), down=(96, 32), rare=(96, 32))
WEIGHTS = {f"{name}.weight": values for name, values in WEIGHTS.items()} | {"shut": np.full(96, -50.0)}
SAMPLES = [{"x": np.random.default_rng(0).normal(size=(4, 8, 64)).astype(np.float32)}]
# No case opens the gate before `rare`.
TEXT = """layers (float[rows, length, 64] x) => (float[rows, length, 32] y) {
    wide = MatMul(x, "up.weight")
    active = Relu(wide)
    usual = MatMul(active, "down.weight")
    lowered = Add(wide, shut)
    gate = Relu(lowered)
    seldom = MatMul(gate, "rare.weight")
    y = Add(usual, seldom)
}"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_graph(tmp_path_factory.mktemp("audit") / "original.onnx", TEXT, WEIGHTS)


def verify(original, path, **options):
    return onnxproof.verify(original, path, inputs=SAMPLES, budget=1e-3, **options)


def with_factors(path, **factors):
    scaled = {f"{name}.weight": WEIGHTS[f"{name}.weight"] * factor for name, factor in factors.items()}
    return save_graph(path, TEXT, WEIGHTS | scaled)


@pytest.mark.parametrize("options", [{}, {"atol": 0.1}])
def test_a_weight_that_no_case_reaches_is_a_finding(original, tmp_path, options):
    report = verify(original, with_factors(tmp_path / "stale.onnx", rare=1.1), **options)
    assert [(each.kind, each.weight, each.module) for each in report.findings] == [("weights", "rare.weight", "rare")]
    assert all(case.status == "agreed" for case in report.cases)
    with pytest.raises(onnxproof.AtolError, match=r"rare\.weight in every row: .* 1\.1 times as large"):
        report.raise_for_verdict()


def test_a_factor_that_is_made_up_for_elsewhere_is_no_finding(original, tmp_path):
    report = verify(original, with_factors(tmp_path / "folded.onnx", up=0.5, down=2))
    assert report.verdict == "pass"
    assert any("up.weight" in each.what for each in report.untested)
    assert report.checks[0].weights.matched == 96 * 32 + 96


def test_the_users_tolerance_judges_a_weight_that_the_cases_reach(original, tmp_path):
    assert verify(original, with_factors(tmp_path / "near.onnx", down=1.001), atol=1.0).verdict == "pass"


def test_a_sound_quantised_graph_passes_with_its_twin(original, tmp_path):
    report = verify(original, dynamic(original, tmp_path / "small.onnx"))
    [check] = report.checks
    assert (report.verdict, check.twin.verdict, check.weights.matched) == ("pass", "pass", check.weights.values)
    assert all(case.measurements for case in (*check.cases, *check.twin.cases) if case.status == "agreed")
    assert "100.0% of the" in markdown_text(report)


def test_scales_that_are_a_quarter_off_fail_within_the_task_limits(original, tmp_path):
    path = change_tensor(in_blocks(original, tmp_path / "q4.onnx"), "down.weight_scales", lambda scales: 1.25 * scales)
    report = verify(original, path)
    assert all(each.agrees for each in report.agreement)
    assert [(each.kind, each.weight) for each in report.findings] == [("weights", "down.weight")]


def test_a_small_fault_at_one_length_of_a_quantised_graph_fails(original, tmp_path):
    path = dynamic(original, tmp_path / "int8.onnx")
    fault = """
        length = Shape<start = 1, end = 2>(x)
        special = Constant<value_ints = [23]>()
        is_special = Equal(length, special)
        factor = Constant<value_float = 1.001>()
        changed = Mul(right, factor)
        wrong = Where(is_special, changed, right)
    """
    with edited(path) as model:
        rewrite_output(model, "y", fault)
    [finding] = onnxproof.verify(original, path, inputs=SAMPLES).findings
    assert (finding.kind, finding.in_twin) == ("tolerance", True)
    assert "23" in finding.condition


def test_weights_that_were_rescaled_before_quantising_are_untested_and_no_finding(original, tmp_path):
    gains = np.random.default_rng(0).uniform(0.5, 2, 96)
    rescaled = {"up.weight": WEIGHTS["up.weight"] * gains, "shut": WEIGHTS["shut"] * gains}
    rescaled |= {key: WEIGHTS[key] / gains[:, None] for key in ("down.weight", "rare.weight")}
    report = verify(original, in_blocks(save_graph(tmp_path / "awq.onnx", TEXT, rescaled), tmp_path / "q4.onnx"))
    assert report.verdict == "pass", report.reason
    assert any("down.weight" in each.what for each in report.untested)


def test_an_operator_with_no_float_form_is_named(original, tmp_path):
    options = {"quant_format": QuantFormat.QOperator}
    report = verify(original, static(original, tmp_path / "codes.onnx", SAMPLES, **options))
    assert report.checks[0].twin is None
    assert any("QLinearMatMul" in each.why for each in report.untested)
    assert {case.status for case in report.cases if not case.measurements} == {"no_evidence"}


def test_three_damaged_matrices_among_many_are_not_taken_for_a_rescaling(tmp_path):
    weights = matrices(**{f"layer{index}.weight": (64, 64) for index in range(20)})
    layers = "  ".join(f'm{x} = MatMul(h{x}, "layer{x}.weight")  h{x + 1} = Add(h{x}, m{x})' for x in range(20))
    text = f"g (float[rows, length, 64] x) => (float[rows, length, 64] y) {{ h0 = Abs(x)  {layers}  y = Neg(h20) }}"
    weights = {name: values / 20 for name, values in weights.items()}
    gains = np.random.default_rng(0).uniform(0.5, 2, 64)
    damaged = {f"layer{index}.weight": weights[f"layer{index}.weight"] * gains for index in (4, 5, 6)}
    path = dynamic(save_graph(tmp_path / "damaged.onnx", text, weights | damaged), tmp_path / "int8.onnx")

    report = verify(save_graph(tmp_path / "original.onnx", text, weights), path)

    assert {each.weight for each in report.findings} == set(damaged)
