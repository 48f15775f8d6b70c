import pytest

from onnxproof.cases.input_search import accepted_range, furthest_accepted
from onnxproof.core.signature import Axis


@pytest.mark.parametrize(("goal", "furthest", "most_runs"), [(8, 24, 4), (32, 32, 1), (64, 64, 0), (1024, 200, 8)])
def test_the_furthest_size_is_found_on_either_side(goal, furthest, most_runs):
    tried = []

    def accepts(size):
        tried.append(size)
        return 20 <= size <= 203

    assert furthest_accepted(accepts, 64, goal, step=8) == furthest
    assert len(tried) <= most_runs
    assert all(size % 8 == 0 for size in tried)


def test_an_axis_gets_the_step_and_the_ends_that_the_model_accepts():
    axis = accepted_range(Axis("length", 16), lambda size: size % 4 == 0 and 8 <= size <= 40)
    assert (axis.multiple, axis.minimum, axis.maximum) == (4, 8, 40)
    assert accepted_range(Axis("length", 16), lambda size: size == 16) is None
