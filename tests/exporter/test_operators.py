"""Operators that PyTorch's own tracer or translator gets wrong. Most examples are the rows of the sweep."""

import itertools

import numpy as np
import pytest
import torch
from support.graphs import run_graph
from support.in_process import in_process  # noqa: F401
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.nn.utils.rnn import pack_padded_sequence as pack

import onnxproof
from benchmarks.operators.rows import LENGTHS, TRACED_SIZES, Given, Row
from benchmarks.operators.trial import ROWS, try_here
from onnxproof.exporters.torch.substitutes.table import substituted

pytestmark = pytest.mark.usefixtures("in_process")


def assert_same_with_substitutes(function, *arguments):
    with torch.no_grad():
        desired = function(*arguments)
        with substituted():
            actual = function(*arguments)
    torch.testing.assert_close(actual, desired, rtol=1e-4, atol=2e-5, equal_nan=True)


@pytest.fixture(autouse=True)
def plain_kernels():
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)


def test_substitutes_give_what_every_row_of_the_sweep_gives():
    for name, row in ROWS.items():
        try:
            assert_same_with_substitutes(row.module, *row.draw(TRACED_SIZES))
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")


SPECTRUM, VALUES = torch.randn(9, 7, dtype=torch.cfloat), torch.randn(4, 5, 6)
PLACES, ENDLESS = torch.tensor([0, 0, 2, 2]), torch.tensor([-torch.inf, -torch.inf, torch.inf, 1.0])
CORNERS = {
    "istft beyond the frames": lambda: torch.istft(SPECTRUM, 16, 4, window=torch.hamming_window(16), length=50),
    "istft of an odd size": lambda: torch.istft(SPECTRUM, 17, 5, window=torch.ones(17), center=False),
    "maximum of infinities": lambda: torch.zeros(3).scatter_reduce(0, PLACES, ENDLESS, "amax", include_self=False),
    "mean of integers": lambda: torch.ones(3).long().scatter_reduce_(0, PLACES, torch.tensor([-4, 1, 5, 1]), "mean"),
    "logaddexp of infinities": lambda: torch.logaddexp(ENDLESS, ENDLESS.roll(1)),
    "the poles of gamma": lambda: [f(torch.arange(-16.0, 400) / 4) for f in (torch.special.gammaln, torch.digamma)],
    "the ends of erfinv": lambda: torch.tensor([-2, -1, -0.99999, 0, 1e-9, 0.997, 1]).erfinv(),
    "median with NaN": lambda: VALUES.log().median(1, keepdim=True).values,
    "several quantiles": lambda: VALUES.quantile(torch.tensor([0.0, 0.4, 1.0]), dim=-2, keepdim=True),
    "a pivot of zero": lambda: torch.inverse(torch.tensor([[0.0, 2.0, 1.0], [3.0, 0.0, 0.0], [0.0, 0.0, 4.0]])),
    "solve for vectors": lambda: torch.linalg.solve(VALUES[..., :5] + 5 * torch.eye(5), VALUES[..., 5]),
    "soft targets": lambda: functional.cross_entropy(VALUES, VALUES.softmax(1), torch.arange(5.0), label_smoothing=0.2),
    "ignored targets": lambda: functional.cross_entropy(
        VALUES[..., 0], PLACES, torch.arange(5.0) + 1, ignore_index=2, label_smoothing=0.2
    ),
    "more windows than values": lambda: functional.adaptive_max_pool2d(VALUES, (7, 13)),
    "attention of five axes": lambda: functional.scaled_dot_product_attention(
        *[VALUES.reshape(2, 2, 1, 5, 6)] * 3, VALUES[0, :, :5]
    ),
    "grid of a volume": lambda: functional.affine_grid(VALUES[:, :3, :4], [4, 1, 2, 3, 5], align_corners=True),
    "a long running maximum": lambda: tuple(torch.cat([torch.ones(1) * 9, VALUES.flatten().repeat(40)]).cummax(0)),
}


@pytest.mark.parametrize("name", CORNERS)
def test_substitutes_hold_in_the_corners(name):
    assert_same_with_substitutes(CORNERS[name])


def test_a_model_may_read_and_rebuild_packed_data():
    layer, x, lengths = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), torch.randn(6, 3, 3), torch.tensor([2, 5, 3])
    first = torch.randn(4, 3, 2), torch.randn(4, 3, 4)

    def tagged():
        packed = pack(x, lengths, enforce_sorted=False)
        states, last = layer(rnn.PackedSequence(packed.data.tanh(), *packed[1:]), first)
        return tuple(states), last, rnn.pad_packed_sequence(states, total_length=9)

    assert_same_with_substitutes(tagged)


def test_functions_are_themselves_again_after_a_trace_that_failed():
    code = pack.__code__
    with pytest.raises(ZeroDivisionError), substituted():
        assert pack.__code__ is not code
        raise ZeroDivisionError
    assert pack.__code__ is code


@pytest.mark.parametrize(
    "name",
    [
        "GRU, packed",
        "scatter_reduce, mean",
        "istft, of magnitude and phase",
        "complex arithmetic",
        "complex weights",
        "TransformerEncoder, causal",
    ],
)
def test_a_row_exports_for_any_size(name):
    result = try_here(ROWS[name], budget=0)
    assert result.outcome == "pass", result.detail


def test_lengths_that_must_be_sorted_are_generated_so(tmp_path):
    def last_state(layer, x, lengths):
        return layer(pack(x, lengths, batch_first=True))[1]

    row = Row(last_state, nn.GRU(2, 3), Given(("batch", "length", 2)), LENGTHS)
    sample = torch.randn(4, 7, 2), torch.tensor([7, 5, 5, 2])

    report = onnxproof.export(row.module, tmp_path, inputs=sample, dynamic_axes=row.dynamic_axes, cache=False)

    assert {case.shapes["input_1"][0] for case in report.cases if case.status == "agreed"} >= {1, 4, 9}


def test_a_size_at_which_an_output_is_missing_is_listed_as_untested(tmp_path):
    row = ROWS["chunk, free axis"]

    report = onnxproof.export(row.module, tmp_path, inputs=row.draw(TRACED_SIZES), dynamic_axes=row.dynamic_axes)

    assert "length below 2" in [each.what for each in report.untested]


def test_atan2_is_right_on_the_axes_and_at_infinity(tmp_path):
    y, x = torch.tensor(list(itertools.product([0.0, -0.0, 1.5, -2.0, torch.inf, -torch.inf], repeat=2))).T
    row = Row(torch.atan2, Given((36,)), Given((36,)))

    onnxproof.export(row.module, tmp_path, inputs=row.draw({}), budget=0, cache=False)

    actual = run_graph(tmp_path / "model.onnx", input_0=y.contiguous(), input_1=x.contiguous())["output"]
    np.testing.assert_allclose(actual, torch.atan2(y, x), atol=1e-6)
