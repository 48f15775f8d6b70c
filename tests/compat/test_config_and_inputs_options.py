import numpy as np
import pytest
import torch

import onnxproof
from onnxproof import DummyInputGenerator, OnnxConfig, OnnxproofError
from onnxproof.cases.fit import sample_case
from onnxproof.compat.additions import read_arrays
from onnxproof.core.signature import Axis, Input, Signature, Vocabulary

IDS = [[5, 6, 7]]
TEXT = ("batch_size", "sequence_length")
SIGNATURE = Signature(
    "fill-mask",
    (
        Input("input_ids", "int64", "tokens", TEXT, vocabulary=Vocabulary(10)),
        Input("attention_mask", "int64", "mask", TEXT),
        Input("token_type_ids", "int64", "segments", TEXT),
        Input("position_ids", "int64", "positions", TEXT),
    ),
    (),
    {"batch_size": Axis("batch", 2), "sequence_length": Axis("length", 2, maximum=2)},
)


class Sevens(DummyInputGenerator):
    SUPPORTED_INPUT_NAMES = ("input_ids",)

    def generate(self, input_name, framework="pt", int_dtype="int64", float_dtype="fp32"):
        return self.constant_tensor([3, 11], 7, framework=framework)


class Config(OnnxConfig):
    DUMMY_INPUT_GENERATOR_CLASSES = (Sevens,)
    ATOL_FOR_VALIDATION = {"question-answering": 1e-3}  # noqa: RUF012
    ATOL_FOR_VALIDATION_FOR_EACH_OUTPUT = {"end_logits": 1e-2, "attentions": 1.0}  # noqa: RUF012
    inputs = {"input_ids": dict(enumerate(TEXT))}  # noqa: RUF012


def case_of(sample):
    return sample_case(SIGNATURE, "sample_1", read_arrays("sample_1", sample), seed=0)


def test_a_sample_is_completed_and_never_cut():
    assert {name: array.tolist() for name, array in case_of({"input_ids": torch.tensor(IDS)}).inputs.items()} == {
        "input_ids": IDS,
        "attention_mask": [[1, 1, 1]],
        "token_type_ids": [[0, 0, 0]],
        "position_ids": [[0, 1, 2]],
    }


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"ids": IDS}, "ids, which is not an input. The inputs are: input_ids"),
        ({"input_ids": IDS[0]}, r"shape \[3\], and the model takes 2 axes"),
        ({"input_ids": IDS, "attention_mask": [[1]]}, "sequence_length of 3"),
        ({"attention_mask": [[1]]}, "lacks input_ids"),
        ({"input_ids": [[0.5]]}, "fractions"),
        ({"input_ids": [[1], [1, 2]]}, "Pad its rows"),
        ({"input_ids": "a text"}, "no numbers"),
        ({}, "empty"),
        (np.ones(3), "Give a mapping"),
    ],
)
def test_unusable_samples(sample, message):
    with pytest.raises(OnnxproofError, match=message):
        case_of(sample)


def test_export_adds_the_cases_and_takes_the_tolerances(qa_model, tmp_path):
    samples = [{"input_ids": torch.tensor(IDS)}, {"input_ids": np.full((2, 5), 9, np.int32)}]
    report = onnxproof.export(qa_model, tmp_path / "onnx", config=Config(), inputs=samples, budget=0)
    cases = {case.name: case for case in report.cases if case.status == "agreed"}
    shapes = [cases[name].shapes["attention_mask"] for name in ("sample_1", "sample_2", "dummy_inputs")]
    assert shapes == [(1, 3), (2, 5), (3, 11)]
    limits = {each.output: each.limit for each in cases["sample_1"].measurements}
    assert limits == pytest.approx({"start_logits": 1e-3, "end_logits": 1e-2})
    assert report.options["atol"] == 1e-3


def test_a_config_that_sets_no_tolerance_leaves_it_calibrated(qa_model, qa_report):
    report = onnxproof.verify(qa_model, qa_report.folder, config=OnnxConfig(), inputs={"input_ids": IDS}, budget=0)
    sample = next(case for case in report.cases if case.name == "sample_1")
    assert report and {each.rule for each in sample.measurements} == {"calibrated"}


def test_a_sample_that_the_original_rejects_is_an_error(qa_model, qa_report):
    with pytest.raises(OnnxproofError, match="rejects sample_2"):
        onnxproof.verify(qa_model, qa_report.folder, inputs=[{"input_ids": IDS}, {"input_ids": [[10**6]]}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": Config}, "Give an instance"),
        ({"config": Config(None, "fill-mask"), "task": "question-answering"}, "made for fill-mask"),
        ({"inputs": {"input_ids": IDS}, "verify": False}, "verify=False"),
    ],
)
def test_contradictions_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(OnnxproofError, match=message):
        onnxproof.export(tmp_path / "absent", tmp_path / "onnx", **options)
