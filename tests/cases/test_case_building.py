import numpy as np
import pytest

from onnxproof.cases.build import TooLargeError, build_case
from onnxproof.cases.plan import GIGA, Plan
from onnxproof.cases.probes import Probe, vocabulary_sweep
from onnxproof.core.signature import Axis, Input, Landmark, Output, Signature, Vocabulary

AXES = ("batch_size", "sequence_length")
VOCABULARY = Vocabulary(1000, pad=0, prefix=(1,), suffix=(2,), special=(0, 1, 2))
TEXT = Signature(
    "fill-mask",
    (Input("input_ids", "int64", "tokens", AXES, vocabulary=VOCABULARY), Input("mask", "int64", "mask", AXES)),
    (Output("logits", "mask"),),
    {
        "batch_size": Axis("batch", 2),
        "sequence_length": Axis("length", 16, landmarks=(Landmark(256, "window", "sliding_window"),)),
    },
    work=GIGA,
)


def test_a_case_depends_on_its_seed_and_name_alone():
    def ids(name, seed):
        return build_case(TEXT, Probe(name), seed).inputs["input_ids"].tolist()

    assert ids("a", 0) == ids("a", 0)
    assert ids("a", 1) != ids("a", 0) != ids("b", 0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_are_framed_and_padded_by_different_amounts(side):
    inputs = build_case(TEXT, Probe("padded", {"batch_size": 3}, padding=side), 0).inputs
    ids, mask = inputs["input_ids"], inputs["mask"].astype(bool)
    assert len(set(mask.sum(axis=1))) == 3
    assert mask[:, -1 if side == "left" else 0].all()
    assert not ids[~mask].any()
    assert {(row[kept][0], row[kept][-1]) for row, kept in zip(ids, mask, strict=True)} == {(1, 2)}


def test_the_vocabulary_sweep_uses_every_id():
    cases = [build_case(TEXT, probe, 0) for probe in vocabulary_sweep(TEXT)]
    assert set(np.concatenate([case.inputs["input_ids"].ravel() for case in cases])) == set(range(1000))


def test_what_the_budget_leaves_out_is_listed_and_thorough_runs_it():
    around_the_window = {f"sequence_length={size}" for size in (255, 256, 257)}
    poor, thorough = Plan(TEXT, budget=0), Plan(TEXT, budget=0, thorough=True)
    assert poor.optional() == []
    assert around_the_window <= set(poor.untested[0].what.split(", "))
    assert around_the_window <= {probe.name for probe in thorough.optional()}
    assert thorough.untested == []


def test_usual_sizes_that_are_too_large_are_refused_even_for_a_small_probe():
    huge = TEXT.with_fixed({"batch_size": 100_000, "sequence_length": 128})
    with pytest.raises(TooLargeError, match=r"input_ids \[100000, 128\].*2,000,000 tokens"):
        build_case(huge, Probe("trial", {"batch_size": 1}), 0)
