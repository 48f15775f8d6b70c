"""What NaN, noise, randomness and state in the original excuse, and what they do not."""

import numpy as np
import pytest
import torch
from support.onnx_graphs import save_graph

import onnxproof
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.signature import Output, Signature
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.judge import Judge
from onnxproof.verifier.reference import Expectations
from onnxproof.verifier.rules.noise import NoiseRule

VALUES = np.random.default_rng(0).normal(size=(4, 50)).astype(np.float32)


class Known(Expectations):
    """An original whose result is `desired`, and `rounded` when it rounds in another way."""

    signature = Signature(None, (), (Output("y"),))

    def __init__(self, desired, rounded):
        self._desired, self._rounded = (Spooled(({"y": each},)) for each in (desired, rounded))

    def result(self, case):
        return self._desired

    def noise_floor(self, output, bits):
        return 2.0**-23

    def noise_estimates(self, case, output, bits):
        yield from (2.0**-23, max(self.differences(case, self._rounded).get("y", 0), 2.0**-23))

    def needs(self, case, name):
        return True


def outcome(actual, desired, rounded=None, atol=None):
    judge = Judge(NoiseRule(), Known(desired, desired if rounded is None else rounded), Tolerances(atol))
    (judgement,) = judge.judge_case(Case("any", {}), "", "", Spooled(({"y": actual},))).values()
    return "fault" if judgement.finding else "doubt" if judgement.doubt else judgement.remark or "agreed"


def with_nan(values, columns):
    return np.where(np.arange(50) < columns, np.nan, values)


@pytest.mark.parametrize("atol", [None, 1e-4])
def test_nan_leaves_the_other_elements_to_be_judged(atol):
    assert outcome(with_nan(VALUES + 0.01, 1), with_nan(VALUES, 1), atol=atol) == "fault"
    assert outcome(with_nan(VALUES + 0.01, 49), with_nan(VALUES, 49), atol=atol) == "fault"
    assert outcome(with_nan(VALUES, 2), with_nan(VALUES, 1), atol=atol) == "fault"
    assert outcome(VALUES, with_nan(VALUES, 1), atol=atol).what == "some elements of y"
    assert outcome(VALUES, with_nan(VALUES, 49), atol=atol) == "doubt"


def test_noise_is_measured_beside_nan():
    desired = with_nan(VALUES, 1)
    assert outcome(desired * (1 + 1e-4), desired, desired * (1 + 5e-5)).why == "the original's are NaN"


@pytest.mark.parametrize(("error", "expected"), [(0.001, "doubt"), (0.3, "doubt"), (1, "fault")])
def test_much_noise_does_not_explain_any_error(error, expected):
    assert outcome(VALUES * (1 + error), VALUES, VALUES * 1.02) == expected


@pytest.mark.parametrize(("columns", "expected"), [(1, "doubt"), (25, "fault")])
def test_one_label_that_rounding_changes_does_not_explain_many(columns, expected):
    labels = np.arange(200).reshape(4, 50)
    assert outcome(labels + (np.arange(50) < columns), labels, np.maximum(labels, 1)) == expected


class Remembering(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.call = call

    def forward(self, x):
        return self.call(self, x)


def in_place(module, x):
    y = x + module.total
    module.total += x[0]
    return y


def assigned(module, x):
    y, module.total = x + module.total, x[0]
    return y


def counted(module, x):
    module.total.add_(1)
    return x + 0


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (in_place, "lacks the output total_output"),
        (assigned, "lacks the output total_output"),
        (counted, "agree with the original"),
        (lambda module, x: x + torch.rand_like(x), "is random"),
    ],
)
def test_state_and_randomness_are_told_apart(tmp_path, call, phrase):
    path = save_graph(tmp_path / "model.onnx", "g (float[2, 3] x) => (float[2, 3] y) { y = Identity(x) }")
    report = onnxproof.verify(Remembering(call), path, inputs=torch.randn(2, 3), name_map={"y": "output"})
    assert phrase in report.reason
    assert report.verdict == ("pass" if call is counted else "inconclusive" if "random" in phrase else "fail")
    assert "rounding" not in report.model_dump_json()
