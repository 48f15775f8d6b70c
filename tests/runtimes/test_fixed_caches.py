"""Caches of a fixed length: behind GroupQueryAttention, and written in place as mobius does it."""

import numpy as np
import onnx
import pytest
import transformers as tf
from onnx import parser
from runtimes.foreign_graphs import fused_llama, write_fused
from support.graph_edits import edited

import onnxproof
from onnxproof.core.case import Case
from onnxproof.graphs.program import State

IN_PLACE = """
<ir_version: 11, opset_import: ["" : 24]>
fixed (
    int64[batch, length] input_ids, int64[batch, length] position_ids, float[batch, 80, 16] "key_cache.0",
    float[batch, 80, 16] "value_cache.0", int64[batch] write_indices, int64[batch] nonpad_kv_seqlen
) => (
    float[batch, length, 99] logits,
    float[batch, 80, 16] "updated_key_cache.0", float[batch, 80, 16] "updated_value_cache.0"
) <int64 last = {LAST}> {
    x = Gather(embed_tokens, input_ids)
    normed = RMSNormalization <epsilon = 1e-6> (x, input_layernorm)
    q = MatMul(normed, q_proj)
    k = MatMul(normed, k_proj)
    v = MatMul(normed, v_proj)
    turned_q = RotaryEmbedding <num_heads = 2> (q, cos, sin, position_ids)
    turned_k = RotaryEmbedding <num_heads = 1> (k, cos, sin, position_ids)
    start = Min(write_indices, last)
    "updated_key_cache.0" = TensorScatter <axis = 1> ("key_cache.0", turned_k, start)
    "updated_value_cache.0" = TensorScatter <axis = 1> ("value_cache.0", v, start)
    attended = Attention <q_num_heads = 2, kv_num_heads = 1, is_causal = 1>
        (turned_q, "updated_key_cache.0", "updated_value_cache.0", , , , nonpad_kv_seqlen)
    mixed = MatMul(attended, o_proj)
    y = Add(x, mixed)
    z = RMSNormalization <epsilon = 1e-6> (y, norm)
    logits = MatMul(z, lm_head)
}
"""


@pytest.fixture(scope="module")
def llama():
    return fused_llama()


def verify(model, path):
    return onnxproof.verify(model, path, budget=1e-6, diagnose=False)


@pytest.mark.parametrize(("last", "verdict"), [(79, "pass"), (60, "fail")])
def test_a_cache_that_is_written_in_place_is_stepped_to_its_end(llama, tmp_path, last, verdict):
    graph = parser.parse_model(IN_PLACE.replace("LAST", str(last)))
    graph.graph.initializer.extend(onnx.load(write_fused(llama, tmp_path / "model.onnx")).graph.initializer)
    onnx.save(graph, tmp_path / "model.onnx")
    report = verify(llama, tmp_path / "model.onnx")

    assert report.verdict == verdict, report.reason
    assert {each.kind for each in report.findings} <= {"tolerance"}
    assert "sequence_length above 80" in {each.what for each in report.untested}


def test_grouped_attention_passes_with_a_fixed_cache_and_mask(llama, tmp_path):
    with edited(write_fused(llama, tmp_path / "model.onnx")) as graph:
        for value in (*graph.graph.input, *graph.graph.output):
            for size in value.type.tensor_type.shape.dim:
                if fixed := {"past": 80, "total": 80, "kv_cache_dim": 16}.get(size.dim_param):
                    size.dim_value = fixed
        node = next(node for node in graph.graph.node if node.output[0] == "total")
        node.CopyFrom(onnx.helper.make_node("ReduceMax", ["lengths"], ["total"], keepdims=0))
    report = verify(llama, tmp_path / "model.onnx")

    assert report.verdict == "pass", report.reason
    assert "made_up_cache_up_to_80" in {case.name for case in report.cases}


def test_a_cache_that_holds_only_its_window_passes(llama, tmp_path):
    model = tf.MistralForCausalLM(tf.MistralConfig(**llama.config.to_diff_dict() | {"sliding_window": 10})).eval()
    model.load_state_dict(llama.state_dict())
    with edited(write_fused(llama, tmp_path / "model.onnx", window=10)) as graph:
        node = next(node for node in graph.graph.node if node.op_type == "GroupQueryAttention")
        node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    report = verify(model, tmp_path / "model.onnx")

    assert report.verdict == "pass", report.reason
    assert "made_up_cache_beyond_10" in {case.name for case in report.cases}


def test_made_up_rows_are_the_same_in_a_fixed_cache_as_in_a_growing_one():
    case, filled = Case("long", {}, steps=(4, 1), made_up=5), np.arange(8.0).reshape(1, 4, 2)
    growing, fixed = (State("past.0.value", "present.0.value", "append", (length, 2)) for length in (0, 12))

    lengthened = fixed.lengthened(np.pad(filled, ((0, 0), (0, 8), (0, 0))), case)

    np.testing.assert_array_equal(lengthened[:, :9], growing.lengthened(filled, case))
    assert not lengthened[:, 9:].any()
