"""The checks that keep `make bench-faults-real` honest, on a graph of one node."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest
from faults.ground_truth import MislabelledError
from faults.real import scores
from faults.real.exports import Export
from faults.real.ground_truth import confirm, error_of
from faults.real.pairs import Kind, Pair
from faults.real.planted import PAIRS, select
from faults.real.run import Result, run
from faults.trials import Trial
from faults.witness import open_graph, run_graph

ONES = np.ones(2, np.float32)


@dataclass(frozen=True)
class Doubling:
    name = "doubling"
    loader = ""

    def files(self, cache):
        return cache


@dataclass(frozen=True)
class Ones:
    def of_original(self, original):
        return 2 * ONES

    def of_folder(self, original, folder, graph):
        return run_graph(open_graph(folder / graph), {"x": ONES})["y"]


def write_doubling(cache, folder):
    folder.mkdir()
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) <float w = {2}> {y = Mul(x, w)}'
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")


def scaled_pair(fault, twin, quantised=False):
    def scaled(factor):
        return lambda folder: folder.graph.change_weight("w", lambda weight: np.asarray(factor * weight))

    export = Export(Doubling(), "test", write_doubling, quantised=quantised)
    return Pair(Kind.WEIGHTS, export, Ones(), scaled(fault), scaled(twin))


def confirmed(pair, cache):
    return confirm(pair, *pair.build(cache), cache)


def test_an_edit_reaches_neither_the_export_nor_the_twin(tmp_path):
    pair = replace(scaled_pair(1.25, 1), twin=None)
    errors = confirmed(pair, tmp_path)
    assert (errors.fault, errors.twin) == (0.25, 0)
    assert Ones().of_folder(None, pair.export.folder(tmp_path), "model.onnx").tolist() == [2, 2]


@pytest.mark.parametrize(
    ("fault", "twin", "quantised"),
    [(1, 1, False), (1.5, 1.01, False), (np.nan, 1, False), (1.5, np.nan, False), (1.21, 1.2, True), (2, 1.4, True)],
    ids=["harmless fault", "wrong twin", "botched fault", "botched twin", "lost in the rounding", "ruined twin"],
)
def test_a_mislabelled_pair_is_not_scored_though_an_earlier_form_was_confirmed(fault, twin, quantised, tmp_path):
    confirmed(scaled_pair(1.25, 1, quantised), tmp_path)
    with pytest.raises(MislabelledError):
        confirmed(scaled_pair(fault, twin, quantised), tmp_path)


def test_answers_of_another_shape_or_other_ids_are_wrong():
    assert error_of(ONES[:1], ONES) == error_of([1, 2], [1, 3]) == 1
    assert error_of([1, 2], [1, 2]) == 0


def test_a_fault_is_caught_only_if_its_twin_passes():
    verdicts = [("fail", "pass"), ("fail", "fail"), ("inconclusive", "pass"), ("pass", "pass"), ("fail", "refused")]
    results = [Result("labels_exchanged", None, Trial(0, fault, ""), Trial(0, twin, "")) for fault, twin in verdicts]
    assert "| All | 1 of 5 | 3 of 5 |" in scores.summary(results)


def test_every_fault_has_a_twin_of_its_own():
    assert len({(pair.export.name, pair.twin_name) for pair in PAIRS.values()}) == len(PAIRS) >= 27
    assert {pair.kind for pair in PAIRS.values()} == set(Kind)


def test_pairs_are_chosen_by_fault_export_or_original():
    chosen = {pair.name for pair in select(["labels_*", "resnet18_by_onnxproof", "dinov2"])}
    assert chosen == {"labels_exchanged", "timms_default_crop", "bilinear_for_bicubic_resizing"}


@pytest.mark.slow
def test_a_pair_in_a_published_model_is_told_apart(tmp_path):
    (result,) = run(select(["int8_scales_shifted_by_one_column"]), tmp_path, workers=1, verify=True)
    assert result.caught, result
