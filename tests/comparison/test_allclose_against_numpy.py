"""Whatever the input, the outcome is NumPy's and the advice in the message holds."""

import re
import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onnxproof.comparison import arrays as array_tools
from onnxproof.comparison.closeness import assert_allclose, measure_closeness

SEEDED = settings(max_examples=500, derandomize=True, deadline=None, database=None)

DTYPES = st.sampled_from([*"fedgFD?bhiqBHIQ", ">f4", ">f2"]).map(np.dtype)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4) | arrays.array_shapes(max_side=4)
ORDINARY = st.sampled_from([0, 1e-7, 1e-5, 1e-3, 0.1, 1]) | st.floats(0, 2)
TOLERANCES = (
    ORDINARY
    | ORDINARY.map(np.float32)
    | ORDINARY.map(np.float64)
    | st.sampled_from([-1e-3, -1, 1e6, 1e300, np.inf, -np.inf, np.nan, np.array(0.1), np.array([0.1, 0.2])])
)
WRAPPERS = st.sampled_from(
    [
        lambda array: array,
        lambda array: array.copy(order="F"),
        lambda array: np.flip(np.flip(array).copy()),
        lambda array: np.stack([array, array], axis=-1)[..., 0],
        lambda array: np.broadcast_to(array[:1], array.shape) if array.ndim else array[()],
        lambda array: array.tolist(),
        lambda array: np.ma.masked_array(array, mask=np.arange(array.size).reshape(array.shape) % 2),
    ]
)


@st.composite
def any_array(draw, shape):
    dtype = draw(DTYPES)
    return draw(arrays.arrays(np.float64 if dtype.char == "g" else dtype, shape)).astype(dtype)


@st.composite
def pairs(draw):
    desired = draw(any_array(draw(SHAPES)))
    relation = draw(st.sampled_from(["near", "near", "same shape", "scalar", "any shape"]))
    if relation == "near":
        scale = draw(st.sampled_from([0, 1e-7, 1e-5, 1e-3, 0.1]))
        with warnings.catch_warnings(action="ignore"):
            actual = np.asarray(desired * (1 + scale)).astype(draw(st.just(desired.dtype) | DTYPES))
    else:
        actual = draw(any_array({"same shape": desired.shape, "scalar": (), "any shape": draw(SHAPES)}[relation]))
    return draw(st.permutations([actual, desired]))


def outcome(function, *arguments, **options):
    """The exception raised, if any. Tiny blocks make small arrays cross block boundaries."""
    with warnings.catch_warnings(action="ignore"), mock.patch.object(array_tools, "BLOCK_ELEMENTS", 5):
        try:
            function(*arguments, **options)
        except Exception as error:
            return error
    return None


@SEEDED
@given(pairs(), WRAPPERS, WRAPPERS, TOLERANCES, TOLERANCES, st.booleans(), st.sampled_from([False, False, True]))
def test_outcome_is_numpys(pair, wrap_actual, wrap_desired, rtol, atol, equal_nan, strict):
    arguments = (wrap_actual(pair[0]), wrap_desired(pair[1]), rtol, atol, equal_nan)
    ours = outcome(assert_allclose, *arguments, strict=strict)
    numpys = outcome(np.testing.assert_allclose, *arguments, strict=strict)
    assert type(ours) is type(numpys), (ours, numpys)


@SEEDED
@given(pairs(), ORDINARY | st.sampled_from([-1, np.inf]), ORDINARY | st.just(-1))
def test_advised_tolerances_pass_in_numpy(pair, rtol, atol):
    message = str(outcome(assert_allclose, *pair, rtol, atol))
    for advice in re.findall(r"with rtol=(\S+), atol=(\S+)", message):
        assert outcome(np.testing.assert_allclose, *pair, *map(float, advice)) is None, message
    if "No tolerance would pass" in message:
        assert outcome(np.testing.assert_allclose, *pair, 1, np.inf) is not None


@pytest.mark.parametrize("rtol", [0, 1e-7, 1e-3, np.float64(1e-3), 2e-3, 0.03, 1.5, -1e-3])
@pytest.mark.parametrize("atol", [0, 1e-7, 1e-4, 1])
def test_every_finite_float16_at_the_edge_of_the_tolerance(rtol, atol):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = every_half.astype(np.float64)
        actual = (wide - np.outer([0.5, 0.995, 1.005, -0.999], atol + rtol * abs(wide))).astype(np.float16)
        finite = np.isfinite(actual) & np.isfinite(every_half)
        actual, desired = actual[finite], np.broadcast_to(every_half, finite.shape)[finite]
        expected = np.count_nonzero(~np.isclose(actual, desired, rtol, atol))
    closeness = measure_closeness(actual, desired, rtol=rtol, atol=atol, equal_nan=True, like_numpy=True)
    assert closeness.mismatched == expected


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_magnitudes_agree_to_the_last_bit(dtype):
    values = np.random.default_rng(0).standard_normal(80).view(np.complex128).astype(dtype)
    for desired in (values, values[::-1], values[::3], *values, *values[:, None]):
        for actual in (0, np.zeros_like(desired)):  # at rtol 1 the difference equals the limit
            ours = outcome(assert_allclose, actual, desired, rtol=1)
            assert type(ours) is type(outcome(np.testing.assert_allclose, actual, desired, rtol=1))
