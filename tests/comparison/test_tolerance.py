import pickle

import numpy as np
import pytest

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.errors import OnnxproofError


@pytest.mark.parametrize("nothing", [None, [], {}])
def test_nothing_set_gives_no_tolerance(nothing):
    assert Tolerances.parse(nothing, nothing) == Tolerances()
    assert Tolerances().for_output("logits") is None


@pytest.mark.parametrize(
    "given", [0.5, np.float32(0.5), "0.5", ["0.5"], ["1", "5e-1"], ["logits:0.5"], {"logits": 0.5}]
)
def test_giving_one_makes_the_other_zero(given):
    assert Tolerances.parse(given, None).for_output("logits") == (0.5, 0.0)
    assert Tolerances.parse(None, given).for_output("logits") == (0.0, 0.5)


def test_per_output_comes_before_general_even_when_zero():
    tolerances = Tolerances.parse(["logits:0", "1e-3"], 1e-2)
    assert tolerances.for_output("logits") == (0.0, 1e-2)
    assert tolerances.for_output("boxes") == (1e-3, 1e-2)


def test_per_output_leaves_other_outputs_unset():
    assert Tolerances.parse({"logits": 1e-3}, None).for_output("boxes") is None


def test_output_names_may_contain_colons():
    assert Tolerances.parse(["onnx::Add:0:1e-3"], None).for_output("onnx::Add:0") == (1e-3, 0.0)


@pytest.mark.parametrize(
    "bad", [-1, float("nan"), ["-1e-3"], ["logits:nan"], ["logits"], ["logits:"], {"a": None}, [""]]
)
def test_bad_values_are_refused(bad):
    with pytest.raises(OnnxproofError, match="rtol must be"):
        Tolerances.parse(None, bad)


def test_unknown_output_suggests_the_nearest_or_lists_them():
    tolerances = Tolerances.parse(None, ["logit:1"])
    tolerances.check_names(["logit"])
    with pytest.raises(OnnxproofError, match="Did you mean 'logits'"):
        tolerances.check_names({"logits", "boxes"})
    with pytest.raises(OnnxproofError, match="The outputs are: 'x', 'y'"):
        tolerances.check_names(["x", "y"])


def test_travels_to_a_child_process():
    tolerances = Tolerances.parse(["a:1", "2"], 3)
    assert pickle.loads(pickle.dumps(tolerances)) == tolerances
