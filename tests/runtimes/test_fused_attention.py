"""Graphs as onnxruntime-genai's builder writes them: GroupQueryAttention, with its rotary table and its limits."""

import pytest
import torch
import transformers as tf
from runtimes.foreign_graphs import LIMIT, fused_llama, trace, write_fused
from support.tiny_models import BERT, randomised

import onnxproof


@pytest.fixture(scope="module")
def llama():
    return fused_llama()


def fused(model, path, **faults):
    return onnxproof.verify(model, write_fused(model, path, **faults), budget=1e-6, diagnose=False)


def test_a_sound_graph_passes_with_the_limits_of_its_operator_listed(llama, tmp_path):
    report = fused(llama, tmp_path / "model.onnx")

    assert report.verdict == "pass"
    limits = {"left padding", "several tokens at once on a filled cache, in a batch", f"sequence_length above {LIMIT}"}
    assert limits <= {each.what for each in report.untested}
    assert {"decode_padded_right", f"made_up_cache_up_to_{LIMIT}"} <= {case.name for case in report.cases}
    assert onnxproof.verify(tmp_path / "model.onnx", tmp_path / "model.onnx", budget=0).verdict == "pass"


@pytest.mark.parametrize(
    ("fault", "case"),
    [({"table_rows": LIMIT - 1}, f"made_up_cache_up_to_{LIMIT}"), ({"window": 200}, "made_up_cache_across_200")],
)
def test_a_short_table_or_a_window_of_its_own_fails(llama, tmp_path, fault, case):
    assert case in fused(llama, tmp_path / "model.onnx", **fault).findings[0].cases


def test_a_roberta_graph_that_takes_positions_gets_them_as_roberta_counts(tmp_path):
    model = randomised(tf.RobertaForTokenClassification, tf.RobertaConfig(**BERT | {"num_hidden_layers": 1}))
    samples = {name: torch.full((2, 7), 1) for name in ("input_ids", "attention_mask", "position_ids")}
    samples["attention_mask"][0, 5:] = 0
    path = trace(model, tmp_path / "model.onnx", samples, ["logits"])

    assert onnxproof.verify(model, path, budget=0).verdict == "pass"
