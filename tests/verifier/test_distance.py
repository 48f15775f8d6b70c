import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from onnxproof.comparison.distance import Pair, distance, least_cosine, top_choices, unexplained, worst_excess

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
ordinary = st.floats(-1000, 1000, width=32)


def two_arrays(elements, min_dims=0):
    shapes = array_shapes(min_dims=min_dims, max_dims=3, max_side=4)
    return shapes.flatmap(lambda shape: st.tuples(*[arrays(np.float32, shape, elements=elements)] * 2))


@quick
@given(two_arrays(ordinary, min_dims=1).filter(lambda pair: pair[1].any()))
def test_it_is_the_worst_rows_rms_over_the_whole_rms(pair):
    actual, desired = (each.astype(np.float64) for each in pair)
    expected = np.sqrt(((actual - desired) ** 2).mean(axis=-1).max() / (desired**2).mean())
    assert distance([Pair(*pair)]).error == pytest.approx(expected)


@quick
@given(two_arrays(st.floats(width=32)))
def test_it_is_never_nan_and_a_new_nan_is_infinitely_far(pair):
    actual, desired = pair
    measured = distance([Pair(actual, desired)])
    assert measured.error >= 0
    assert distance([Pair(desired, desired)]).error == 0
    assert measured.nan_share == np.isnan(desired).mean()
    if (np.isnan(actual) & ~np.isnan(desired)).any():
        assert measured.error == np.inf
        assert worst_excess([Pair(actual, desired)], 1e9, 1e9).first_step_beyond == 0


@quick
@given(two_arrays(ordinary), st.floats(0, 100), st.floats(0, 2))
def test_a_users_tolerance_gives_numpys_verdict(pair, atol, rtol):
    close = np.allclose(*(each.astype(np.float64) for each in pair), atol=atol, rtol=rtol)
    assert (worst_excess([Pair(*pair)], atol, rtol).first_step_beyond is None) == close


def test_infinite_tolerances_still_give_the_worst_element():
    pairs = [Pair(np.array([1.0, 5.0, 2.0]), np.array([0.0, 1.0, 1.0]))]
    assert worst_excess(pairs, np.inf, 0).difference == 4
    assert worst_excess(pairs, 0.5, np.inf).first_step_beyond == 0


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (2, 3, 2, 40_000)])
def test_only_padding_is_left_out(shape):
    desired, mask = np.ones(shape, np.float32), np.array([[True, True, False], [True, True, True]])
    actual = desired.copy()
    actual[0, 2] = np.nan
    assert distance([Pair(actual, desired, mask)]).error == 0
    actual[1, 2] = 3
    assert distance([Pair(actual, desired, mask)]).error > 1


@pytest.mark.parametrize("fill", [-1e4, -65504, -1e9, -1e20, np.finfo(np.float32).min, -np.inf])
def test_a_masked_score_does_not_drown_a_fault_beside_it(fill):
    desired = np.array([[1, 2, fill]], np.float32)
    assert distance([Pair(np.array([[1, 2.01, fill]]), desired)]).error > 1e-3
    assert distance([Pair(np.array([[1, 2, fill]]), desired)]).error == 0
    assert distance([Pair(np.array([[1, 2, 0.0]]), desired)]).error > 0.5


def test_only_a_tie_excuses_another_index():
    scores = np.array([[1.0, 1.0, 0.0]] * 3)
    assert unexplained(np.array([1, 2, 7]), np.array([0, 0, 0]), [(scores, 1e-6)]).tolist() == [False, True, True]
    ranked = np.array([3.0, 3.0, 1.0])
    assert not unexplained(np.array([5, 4, 6]), np.array([4, 5, 6]), [(ranked, 1e-6)]).any()
    assert unexplained(np.array([6, 5, 4]), np.array([4, 5, 6]), [(ranked, 1e-6)]).sum() == 2
    assert unexplained(np.array([4, 4, 6]), np.array([4, 5, 6]), [(ranked, 1e-6)]).sum() == 1
    assert unexplained(np.array([5, 4, 6]), np.array([4, 5, 6]), [(ranked, 1e-6)], alone=False).sum() == 2


def test_agreement_in_the_terms_of_the_task():
    pairs = [Pair(np.array([[0, 1.0], [0, 1], [1, 0]]), np.array([[1, 0.0], [1, 0.999], [1, 0]]))]
    assert top_choices(pairs, margin=0.01) == {"choices": 3, "choices_differing": 1, "near_ties": 1}
    assert least_cosine(pairs) == {"least_cosine": 0}
