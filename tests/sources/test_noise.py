import numpy as np
import pytest
from support.tiny_models import tiny_model

import onnxproof
from onnxproof.cases.build import build_case
from onnxproof.cases.probes import Probe
from onnxproof.comparison.distance import Pair, distance
from onnxproof.core.options import LoadOptions
from onnxproof.sources.load import adopt_loaded


@pytest.mark.parametrize(
    "task", ["fill-mask", "automatic-speech-recognition", "object-detection", "text2text-generation"]
)
def test_float64_and_perturbed_runs_differ_from_the_plain_one_by_rounding_alone(task):
    model = tiny_model(task)
    original = adopt_loaded(model, onnxproof.detect(model), LoadOptions())
    case = build_case(original.describe().signature, Probe("any"), seed=0)

    plain, precise, perturbed = (
        next(steps)["logits"]
        for steps in (original.run(case), original.run_precisely(case), original.run_perturbed(case, 1))
    )

    assert (plain.dtype, precise.dtype) == (np.float32, np.float64)
    assert 1e-8 < distance([Pair(precise, plain)]).error < 1e-5
    assert 1e-8 < distance([Pair(perturbed, plain)]).error < 1e-4
