"""Real exports by other tools, verified from end to end."""

import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from onnx.helper import make_tensor_value_info
from runtimes.foreign_graphs import feed_through, one_layer_llama, rename, trace
from support.graph_edits import edited, rename_results
from support.tiny_models import tiny_model

import onnxproof

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
NUMBERED = {"input_ids": "in0", "attention_mask": "in1", "token_type_ids": "in2"}
NUMBERED |= {"start_logits": "out0", "end_logits": "out1"}
RIGHT_MAP = {theirs: ours for ours, theirs in NUMBERED.items()}


def verify(model, path, **options):
    return onnxproof.verify(model, path, budget=0, **options)


def text_samples(names):
    samples = {name: torch.ones(2, 7, dtype=torch.int64) for name in names}
    samples["attention_mask"][0, 5:] = 0
    return samples


@pytest.fixture(scope="module")
def traced(qa_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("traced") / "answers.onnx"
    return trace(qa_model, path, text_samples(TEXT_INPUTS), ["start_logits", "end_logits"])


@pytest.fixture
def numbered(traced, tmp_path):
    with edited(path := shutil.copy(traced, tmp_path)) as model:
        rename(model, NUMBERED)
    return path


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    command = [sys.executable, "-m", "runtimes.foreign_graphs", folder]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return folder


def test_tensorflow_names_and_int32_ids_pass_and_are_announced(qa_model, traced, tmp_path):
    with edited(shutil.copy(traced, tmp_path)) as model:
        for name, theirs in zip(TEXT_INPUTS, ("input_ids:0", "input_mask:0", "segment_ids:0"), strict=True):
            declared = make_tensor_value_info(theirs, onnx.TensorProto.INT32, ["unk__1", "unk__2"])
            feed_through(model, name, "Cast", declared, to=onnx.TensorProto.INT64)
    report = verify(qa_model, tmp_path)
    assert report.verdict == "pass", report.reason
    assert "answers.onnx: the input segment_ids:0 was bound to token_type_ids as a known alias." in report.notes
    assert any("input_ids:0 as int32" in note for note in report.notes)


def test_the_map_that_the_refusal_offers_makes_it_pass(qa_model, numbered):
    with pytest.raises(onnxproof.OnnxproofError, match="in0, in1, in2 could be input_ids, attention_mask") as raised:
        verify(qa_model, numbered)
    offered = dict(flag.strip().split("=") for flag in str(raised.value).split("that is:")[1].split("--map")[1:])
    assert (raised.value.report, offered) == (None, RIGHT_MAP)
    report = verify(qa_model, numbered, name_map=offered)
    assert report.verdict == "pass", report.reason
    assert sum("as --map says" in note for note in report.notes) == len(offered)


@pytest.mark.parametrize(("one", "other"), [("in1", "in2"), ("out0", "out1")])
def test_exchanged_tensors_are_named(qa_model, numbered, one, other):
    report = verify(qa_model, numbered, name_map=RIGHT_MAP | {one: RIGHT_MAP[other], other: RIGHT_MAP[one]})
    assert report.verdict == "fail"
    assert f"{RIGHT_MAP[one]} and {RIGHT_MAP[other]} look exchanged" in report.reason


def test_a_sentence_embedder_passes_without_segment_ids(qa_model, tmp_path):
    path = trace(qa_model.bert, tmp_path / "model.onnx", text_samples(TEXT_INPUTS[:2]), ["token_embeddings"])
    report = verify(qa_model.bert, path)
    assert report.verdict == "pass", report.reason
    assert "the input token_type_ids" in [each.what for each in report.untested]


def test_a_classifier_with_fixed_axes_channels_last_and_a_pixel_mask(captured, tmp_path):
    with edited(path := shutil.copy(captured / "classifier.onnx", tmp_path)) as model:
        declared = make_tensor_value_info("image:0", onnx.TensorProto.FLOAT, [2, 32, 40, 3])
        feed_through(model, model.graph.input[0].name, "Transpose", declared, perm=[0, 3, 1, 2])
        model.graph.input.append(make_tensor_value_info("pixel_mask", onnx.TensorProto.INT64, ["rows", 64, 64]))
    report = verify(tiny_model("image-classification"), path)
    assert report.verdict == "pass", report.reason
    assert sum("as the only candidate" in note for note in report.notes) == 2
    assert any("channels last" in note for note in report.notes)
    assert {"height other than 32", "pixel_mask other than ones"} <= {each.what for each in report.untested}


def test_one_file_of_prefill_and_decode_stands_for_both(captured):
    report = verify(one_layer_llama(), captured / "llama" / "decode.onnx")
    assert report.verdict == "pass", report.reason
    assert {"prefill.onnx", "decode.onnx.data"} <= {file.path for file in report.files}
    assert any(len(case.steps) > 1 for case in report.cases)


def test_a_fault_in_a_cache_under_other_names_fails(captured, tmp_path):
    folder = shutil.copytree(captured / "llama", tmp_path / "llama")
    with edited(folder / "decode.onnx") as model:
        keys, values = (value.name for value in model.graph.output[1:])
        rename_results(model.graph, {keys: values, values: keys})
    report = verify(one_layer_llama(), folder)
    assert (report.verdict, report.findings[0].kind) == ("fail", "tolerance")
    assert report.findings[0].step >= 2


def test_a_graph_for_steps_with_a_fixed_batch_takes_the_prompt_token_by_token(captured, tmp_path):
    model = onnx.load(captured / "llama" / "decode.onnx")
    model.graph.input[-1].type.tensor_type.shape.dim[0].dim_value = 1
    model.graph.input.append(make_tensor_value_info("num_logits_to_keep", onnx.TensorProto.INT64, []))
    onnx.save(model, tmp_path / "steps.onnx")
    report = verify(one_layer_llama(), tmp_path)
    assert report.verdict == "pass", report.reason
    assert "batch_size other than 1" in [each.what for each in report.untested]
    assert max(case.shapes["input_ids"][1] for case in report.cases) > 1
