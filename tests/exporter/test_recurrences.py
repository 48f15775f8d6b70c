"""Layers whose Python code loops over the tokens."""

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from support.graphs import run_graph
from support.tiny_models import LLAMA, randomised

import onnxproof

ONE_LAYER = LLAMA | {"num_hidden_layers": 1}
LINEAR_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
RECURRENT = {
    "state space": lambda: (tf.MambaForCausalLM, tf.MambaConfig(vocab_size=99, hidden_size=16, num_hidden_layers=1)),
    "gated delta rule": lambda: (
        tf.Qwen3_5ForCausalLM,
        tf.Qwen3_5TextConfig(**ONE_LAYER, **LINEAR_HEADS, linear_value_head_dim=8, layer_types=["linear_attention"]),
    ),
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_recurrent_layer_becomes_a_scan_that_takes_any_length(kind, tmp_path):
    model = randomised(*RECURRENT[kind]())
    tokens = torch.randint(3, 99, (2, 131), generator=torch.Generator().manual_seed(0))

    onnxproof.export(model, tmp_path, task="text-generation", budget=0, layout="hub", dtype="fp16")

    path = tmp_path / "onnx/model.onnx"
    graph = onnx.load(path).graph
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs["position_ids"] = torch.arange(131).expand(2, -1)
    logits = run_graph(path, **{each.name: inputs[each.name] for each in graph.input})["logits"]
    assert [node.op_type for node in graph.node].count("Scan") == 1
    np.testing.assert_allclose(logits, model(tokens, use_cache=False).logits.detach(), atol=1e-4)


class _RunningSum(tf.LlamaModel):
    def forward(self, input_ids, **options):
        states = self.embed_tokens(input_ids)
        sums = [states[:, : index + 1].sum(1) for index in range(states.shape[1])]
        return {"last_hidden_state": torch.stack(sums, 1)}


def test_another_loop_is_refused_with_its_place_and_a_remedy_that_works(tmp_path):
    model = randomised(_RunningSum, tf.LlamaConfig(**ONE_LAYER))
    options = {"task": "feature-extraction", "budget": 0, "diagnose": False}

    with pytest.raises(
        onnxproof.OnnxproofError, match=r"loops.*test_recurrences.py, line \d+.*--no-dynamic-axes"
    ) as caught:
        onnxproof.export(model, tmp_path / "out", **options)

    assert caught.value.report is None
    assert list(tmp_path.iterdir()) == []
    assert onnxproof.export(model, tmp_path / "out", dynamic_axes=False, **options)
