"""A quick part of `make bench-faults`, and the checks that keep the benchmark itself honest."""

from dataclasses import replace

import pytest
from faults import scores
from faults.catalogue import EXPORTS, SUBJECTS, select
from faults.ground_truth import MislabelledError, confirm_correct
from faults.models import MODELS
from faults.planted import FAULTS
from faults.subjects import Kind, Threshold
from faults.trials import Trial, has_exact_threshold, is_located, is_right, replays_rightly, run_trials
from faults.workspace import Workspace

QUICK = [
    "bert_by_onnxproof",
    "mistral_by_onnxproof",
    "one_token_has_its_neighbours_embedding",
    "position_table_padded_with_zeros",
    "mask_too_weak",
    "tanh_for_erf_in_one_layer",
    "external_data_missing",
    "not_causal_once_there_is_a_cache",
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("name", QUICK)
def test_the_verdict_is_right(name, workspace):
    (trial,) = run_trials(SUBJECTS[name], workspace, seeds=[0])
    subject = SUBJECTS[name]
    assert is_right(subject, trial), trial
    assert not getattr(subject, "module", None) or is_located(subject, trial), trial
    assert not getattr(subject, "threshold", None) or has_exact_threshold(subject, trial), trial
    assert not trial.replays or replays_rightly(trial), trial


def test_the_catalogue_has_its_promised_breadth():
    assert len(SUBJECTS) == len(FAULTS) + len(EXPORTS)
    assert len(FAULTS) >= 40
    assert len(EXPORTS) >= 30
    assert {fault.kind for fault in FAULTS} == set(Kind)
    assert {MODELS[fault.model].family for fault in FAULTS} == {model.family for model in MODELS.values()}


def test_published_checkpoints_and_optimum_can_be_left_out():
    chosen = select(["resnet*_by_o*"], published=False, optimum=False)
    assert [subject.name for subject in chosen] == ["resnet_by_onnxproof", "resnet_by_ort_optimiser"]


@pytest.mark.parametrize(
    "change",
    [
        {"plant": lambda path: None},
        {"plant": lambda path: path.write_bytes(b"botched")},
        {"threshold": Threshold("sequence_length", 199)},
        {"threshold": Threshold("sequence_length", 201)},
        {"module": "bert.nowhere"},
    ],
    ids=["harmless", "botched", "threshold too low", "threshold too high", "unknown module"],
)
def test_a_mislabelled_fault_is_not_scored(change, workspace):
    with pytest.raises(MislabelledError):
        run_trials(replace(SUBJECTS["position_table_padded_with_zeros"], **change), workspace, seeds=[0])


def test_a_wrong_export_is_not_scored_as_correct(workspace):
    fault = SUBJECTS["mask_ignored_in_one_layer"]
    workspace.build(fault)
    with pytest.raises(MislabelledError):
        confirm_correct(fault.clean, workspace.folder(fault))


def test_a_subject_scores_only_if_every_seed_is_right():
    fault, export = SUBJECTS["mask_too_weak"], SUBJECTS["bert_by_onnxproof"]
    results = [
        scores.Result(fault, [Trial(0, "fail", ""), Trial(1, "fail", "")], ["AtolError", None]),
        scores.Result(fault, [Trial(0, "fail", ""), Trial(1, "inconclusive", "")], ["AtolError", "AtolError"]),
        scores.Result(export, [Trial(0, "pass", ""), Trial(1, "inconclusive", "")], None),
    ]

    summary = scores.summary(results)

    assert "| Faults caught | 1 of 2 | 1 of 2 |" in summary
    assert "| Correct exports passed | 0 of 1 | n/a |" in summary
    assert "| The first finding names the module or its parent | 0 of 1 |" in summary


@pytest.mark.parametrize(
    ("module", "located"),
    [("model.rotary_emb", True), ("model", True), ("model.norm", False), ("", False), (None, False)],
)
def test_a_fault_is_located_in_its_module_or_the_parent(module, located):
    assert is_located(SUBJECTS["rotary_table_ends_early"], Trial(0, "fail", "", module=module)) is located
