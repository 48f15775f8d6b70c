import pytest
import transformers as tf
from support.in_process import in_process  # noqa: F401
from support.tiny_models import LLAMA, randomised, tiny_model

import onnxproof

pytestmark = pytest.mark.usefixtures("in_process")

CHEAP = {"fuse": True, "budget": 0.01}


def llama(**settings):
    return randomised(tf.LlamaForCausalLM, tf.LlamaConfig(**LLAMA | settings))


def test_attention_with_a_window_and_a_cap_is_fused_and_right_with_left_padding(tmp_path):
    config = tf.Gemma2Config(**LLAMA | {"head_dim": 16}, sliding_window=6, attn_implementation="eager")

    report = onnxproof.export(randomised(tf.Gemma2ForCausalLM, config), tmp_path, **CHEAP)

    fusion = report.export.fusion
    assert (fusion.fused_attention, fusion.plain_attention) == (2, 0)
    assert fusion.operators["RotaryEmbedding"] == 4
    assert {"padded_left", "decode_padded_left"} <= {case.name for case in report.cases if case.status == "agreed"}
    assert any("in a batch" in each.what for each in report.untested)


@pytest.mark.slow
@pytest.mark.parametrize(("opset", "fused"), [(18, 0), (23, 2)])
def test_a_head_size_of_12_stays_plain_unless_the_standard_operator_is_used(opset, fused, tmp_path):
    fusion = onnxproof.export(llama(), tmp_path, opset=opset, **CHEAP).export.fusion

    assert (fusion.fused_attention, fusion.plain_attention) == (fused, 2 - fused)
    assert any("multiple of 8" in why for why in fusion.why_plain) != bool(fused)


def test_a_model_that_is_no_decoder_is_pointed_to_the_optimiser(tmp_path):
    with pytest.raises(onnxproof.OnnxproofError, match="--optimize O2"):
        onnxproof.export(tiny_model("text-classification"), tmp_path, fuse=True)
