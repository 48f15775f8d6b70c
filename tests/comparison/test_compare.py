import numpy as np
import pytest
import torch

from onnxproof.comparison.compare import compare
from onnxproof.core.errors import OnnxproofError

ONES = np.ones((2, 3), np.float32)


def test_agreement_comes_with_numbers():
    comparison = compare(torch.ones(2, 3, requires_grad=True) + 2**-20, ONES)
    (array,) = comparison.arrays
    assert comparison
    assert (array.atol, array.rtol, array.closeness.largest_difference) == (1e-5, 1e-5, 2**-20)


def test_a_difference_is_located_and_its_advice_passes():
    actual = ONES.copy()
    actual[1, 2] = 1.5
    comparison = compare({"a": ONES, "b": actual}, {"b": ONES, "a": ONES})
    assert comparison.verdict == "fail"
    assert {array.name: bool(array) for array in comparison.arrays} == {"a": True, "b": False}
    closeness = comparison.arrays[0].closeness
    assert (closeness.mismatched, closeness.worst.index, closeness.worst.actual) == (1, (1, 2), 1.5)
    assert compare(actual, ONES, atol=closeness.passing_atol, rtol=1e-5)
    assert compare(actual, ONES, atol=1e-5, rtol=closeness.passing_rtol)


def test_tolerances_per_name():
    actual, desired = {"a": ONES + 0.1, "b": ONES + 0.1}, {"a": ONES, "b": ONES}
    assert not compare(actual, desired, atol={"a": 0.2})
    assert compare(actual, desired, atol={"a": 0.2}, rtol={"b": 0.2})
    with pytest.raises(OnnxproofError, match="'c', which is not an output"):
        compare(actual, desired, atol={"c": 1})


def test_missing_and_extra_names_fail():
    assert not compare({"a": ONES}, {"a": ONES, "b": ONES})
    assert not compare({"a": ONES, "b": ONES}, {"a": ONES})
    comparison = compare({"a": ONES}, {"b": ONES})
    assert (comparison.verdict, comparison.missing, comparison.extra) == ("fail", ("b",), ("a",))


@pytest.mark.parametrize("actual", [1.0, ONES[0], ONES.T, ONES[None], ONES[:0]])
def test_nothing_is_broadcast(actual):
    assert compare(actual, ONES).verdict == "fail"


@pytest.mark.parametrize("nothing", [{}, [], {"a": ONES[:0]}, ONES * np.nan])
def test_nothing_to_compare_is_no_pass(nothing):
    comparison = compare(nothing, nothing)
    assert not comparison
    assert comparison.verdict == "inconclusive"


def test_nan_and_infinity():
    assert compare([1, np.nan, -np.inf], [1, np.nan, -np.inf])
    assert not compare([1, np.nan], [1, np.nan], equal_nan=False)
    assert not compare([1, np.nan], [1, 1], atol=np.inf)
    assert not compare([np.inf], [-np.inf], atol=np.inf)


@pytest.mark.parametrize(
    ("actual", "desired", "difference"),
    [
        (np.int32(200_001), np.int32(200_000), 1),
        (np.int64(2**62 + 1), np.uint64(2**62), 1),
        (np.int8(127), np.int8(-128), 255),
        (np.uint64(2**64 - 1), np.int64(-1), 2**64),
        (True, False, 1),
        (np.float16(60_000), np.float16(-60_000), 120_000),
    ],
)
def test_differences_neither_round_away_nor_overflow(actual, desired, difference):
    comparison = compare(actual, desired)
    assert not comparison
    assert comparison.arrays[0].closeness.largest_difference == difference
    assert compare(actual, desired, atol=difference)


def test_text_must_be_equal():
    assert compare(["cat", "dog"], ["cat", "dog"])
    assert compare(["cat", "dogs"], ["cat", "dog"]).arrays[0].closeness.worst.index == (1,)
    assert not compare(["1"], [1])


def test_single_arrays_are_paired_whatever_their_names(tmp_path):
    np.save(tmp_path / "mine.npy", ONES + 0.1)
    np.savez(tmp_path / "theirs.npz", logits=ONES)
    for name in ("mine", "logits"):
        assert compare(tmp_path / "mine.npy", str(tmp_path / "theirs.npz"), atol={name: 0.2})
    assert compare(tmp_path / "theirs.npz", ONES).arrays[0].name == "logits"


@pytest.mark.parametrize("bad", [None, [ONES, ONES.T], {"a": {"b": ONES}}, np.ma.masked_array([1, 2], mask=[0, 1])])
def test_what_is_not_an_array_is_refused(bad):
    with pytest.raises(OnnxproofError, match=r"^actual"):
        compare(bad, bad)
