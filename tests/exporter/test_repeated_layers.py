import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from support.graphs import interface, run_graph
from support.tiny_models import BERT, LLAMA, randomised, t5_config

import onnxproof
from onnxproof.exporters.torch.stacks import Stack, find_stacks


def bert(layers):
    return randomised(tf.BertModel, tf.BertConfig(**BERT | {"num_hidden_layers": layers}))


def qwen(kinds):
    types = [{"s": "sliding_attention", "f": "full_attention"}[kind] for kind in kinds]
    settings = {"num_hidden_layers": len(kinds), "use_sliding_window": True, "sliding_window": 6, "layer_types": types}
    return randomised(tf.Qwen2ForCausalLM, tf.Qwen2Config(**LLAMA | settings))


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [("f" * 80, (1, 1, 3)), ("sf" * 4, (1, 2, 6)), ("fff" + "s" * 5, (3, 1, 5)), ("sfsffssf", None), ("fff", None)],
)
def test_one_period_is_found_from_the_structure(kinds, expected):
    assert list(find_stacks(qwen(kinds))) == ([Stack("model.layers", len(kinds), *expected)] if expected else [])


def test_both_routes_give_equal_outputs_and_the_same_module_names(tmp_path):
    model = bert(6)
    short = onnxproof.export(model, tmp_path / "short", cache=False)
    full = onnxproof.export(model, tmp_path / "full", full_trace=True)
    ids = np.random.default_rng(0).integers(0, 99, (3, 11))
    feeds = {"input_ids": ids, "attention_mask": (ids > 9).astype(np.int64), "token_type_ids": ids % 2}

    assert (short.export.route, full.export.route) == ("repeated_layers", "full_trace")
    results = [run_graph(tmp_path / route / "model.onnx", **feeds)["last_hidden_state"] for route in ("short", "full")]
    np.testing.assert_array_equal(*results)
    names = [sorted(node.name for node in onnx.load(tmp_path / r / "model.onnx").graph.node) for r in ("short", "full")]
    assert names[0] == names[1]
    assert "encoder.layer.4.output.dense/MatMul" in names[0]


def test_alternating_layers_are_repeated_with_their_cache(tmp_path):
    report = onnxproof.export(qwen("sf" * 4), tmp_path)

    assert report.export.repeated == ("model.layers: 6 of 8 layers traced",)
    cache = [f"present.{layer}.{kind}" for layer in range(8) for kind in ("key", "value")]
    assert list(interface(tmp_path / "model.onnx")[1]) == ["logits", *cache]


def test_an_encoder_and_its_decoder_are_both_repeated(tmp_path):
    model = randomised(tf.T5ForConditionalGeneration, t5_config(num_layers=5, num_decoder_layers=4))

    repeated = onnxproof.export(model, tmp_path).export.repeated

    assert repeated == ("decoder.block: 3 of 4 layers traced", "encoder.block: 3 of 5 layers traced")


def test_layers_that_differ_by_index_are_all_traced(tmp_path):
    config = tf.GPT2Config(
        vocab_size=99, n_embd=32, n_head=4, n_layer=4, n_positions=40, scale_attn_by_inverse_layer_idx=True
    )

    assert onnxproof.export(randomised(tf.GPT2Model, config), tmp_path).export.route == "full_trace"


class LouderFromTheFourthLayer(torch.nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, hidden):
        return torch.relu(hidden) * (2.0 if self.layer_idx >= 3 else 1.5)


def test_a_shortcut_that_fails_is_replaced_by_a_full_trace(tmp_path):
    model = bert(4)
    for index, layer in enumerate(model.encoder.layer):
        layer.intermediate.intermediate_act_fn = LouderFromTheFourthLayer(index)

    report = onnxproof.export(model, tmp_path)

    assert (report.verdict, report.export.route) == ("pass", "full_trace")
    assert "the graph with repeated layers failed" in report.notes[-1]
