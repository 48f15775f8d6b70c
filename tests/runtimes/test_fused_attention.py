"""Graphs as onnxruntime-genai's builder writes them: GroupQueryAttention, with its rotary table and its limits."""

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from onnx import numpy_helper, parser
from runtimes.foreign_graphs import trace
from support.tiny_models import BERT, LLAMA, randomised

import onnxproof

LIMIT = 300
GRAPH = """
<ir_version: 10, opset_import: ["" : 22, "com.microsoft" : 1]>
fused (
    int64[batch, length] input_ids, int64[batch, total] attention_mask,
    float[batch, 1, past, kv_cache_dim] "past_key_values.0.key",
    float[batch, 1, past, kv_cache_dim] "past_key_values.0.value"
) => (
    float[batch, length, 99] logits,
    float[batch, 1, total, kv_cache_dim] "present.0.key", float[batch, 1, total, kv_cache_dim] "present.0.value"
) <int64[1] axes = {1}, int64 one = {1}> {
    lengths = ReduceSum <keepdims = 0> (attention_mask, axes)
    last = Sub(lengths, one)
    last32 = Cast <to = 6> (last)
    shape = Shape(attention_mask)
    total = Gather(shape, one)
    total32 = Cast <to = 6> (total)
    x = Gather(embed_tokens, input_ids)
    normed = SimplifiedLayerNormalization <epsilon = 1e-6> (x, input_layernorm)
    q = MatMul(normed, q_proj)
    k = MatMul(normed, k_proj)
    v = MatMul(normed, v_proj)
    attended, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = WINDOW>
        (q, k, v, "past_key_values.0.key", "past_key_values.0.value", last32, total32, cos, sin)
    mixed = MatMul(attended, o_proj)
    y = Add(x, mixed)
    z = SimplifiedLayerNormalization <epsilon = 1e-6> (y, norm)
    logits = MatMul(z, lm_head)
}
"""


@pytest.fixture(scope="module")
def llama():
    """Of one layer, whose feed-forward part adds nothing."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = randomised(tf.LlamaForCausalLM, tf.LlamaConfig(**LLAMA | sizes | {"max_position_embeddings": LIMIT}))
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    return model


def fused(model, path, table_rows=LIMIT, window=-1):
    graph = parser.parse_model(GRAPH.replace("WINDOW", str(window)))
    arrays = {name.split(".")[-2]: weight.detach().numpy() for name, weight in model.named_parameters()}
    arrays = {name: array if name == "embed_tokens" else array.T for name, array in arrays.items()}
    angles = torch.outer(torch.arange(table_rows).float(), model.model.rotary_emb.inv_freq)
    arrays |= {"cos": angles.cos().numpy(), "sin": angles.sin().numpy()}
    read = {name for node in graph.graph.node for name in node.input}
    graph.graph.initializer.extend(numpy_helper.from_array(np.array(arrays[x]), x) for x in arrays if x in read)
    onnx.save(graph, path)
    return onnxproof.verify(model, path, budget=1e-6, diagnose=False)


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
