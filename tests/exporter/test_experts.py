"""Mixtures of experts, in which each expert multiplies only the tokens that chose it."""

import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from support.graph_edits import edited
from support.graphs import run_graph
from support.tiny_models import LLAMA, randomised

import onnxproof
from onnxproof.exporters.torch.patches.table import traceable
from onnxproof.runtimes.reference_evaluator import ReferenceSession

EXPERTS = LLAMA | {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
TOKENS = torch.randint(3, 99, (3, 21), generator=torch.Generator().manual_seed(0))
LAYERS, COUNT, UNUSED = 4, 12, (10, 11)
SAMPLES = [{"input_ids": np.random.default_rng(0).integers(3, 99, (8, 16))}]
ONE_TOKEN = {"input_ids": np.array([[7]]), "attention_mask": np.array([[1]]), "position_ids": np.array([[0]])}


def _switch():
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 1}
    # So small a capacity that some tokens find their expert full.
    config = tf.SwitchTransformersConfig(**sizes, num_sparse_encoder_layers=1, num_experts=4, expert_capacity=3)
    return tf.SwitchTransformersEncoderModel, config


def _dbrx():
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
    experts = {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2}
    sizes = {"vocab_size": 99, "d_model": 32, "n_heads": 4, "n_layers": 1}
    return tf.DbrxModel, tf.DbrxConfig(**sizes, attn_config=attention, ffn_config=experts)


LAYOUTS = {
    "transposed with biases": lambda: (tf.GptOssModel, tf.GptOssConfig(**EXPERTS)),
    "one module each": _switch,
    "concatenated": _dbrx,
    "weighed on the way in": lambda: (tf.Llama4TextModel, tf.Llama4TextConfig(**EXPERTS, intermediate_size_mlp=48)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_experts_is_replaced_by_one_that_agrees(layout):
    model = randomised(*LAYOUTS[layout]()).requires_grad_(False)
    expected = model(TOKENS).last_hidden_state

    with traceable(model):
        replaced = [module for module in model.modules() if "forward" in vars(module)]
        actual = model(TOKENS).last_hidden_state

    assert len(replaced) == 1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.fixture(scope="module")
def model():
    """No token ever chooses the `UNUSED` experts."""
    sizes = {"num_hidden_layers": LAYERS, "num_local_experts": COUNT, "hidden_size": 32, "intermediate_size": 32}
    mixture = randomised(tf.MixtralForCausalLM, tf.MixtralConfig(**EXPERTS | sizes)).requires_grad_(False)
    for layer in mixture.model.layers:
        # Of a row and its negative one always scores above 0.
        layer.mlp.gate.weight[5:10] = -layer.mlp.gate.weight[:5]
        layer.mlp.gate.weight[list(UNUSED)] = 0
    return mixture


@pytest.fixture(scope="module")
def report(model, tmp_path_factory):
    return onnxproof.export(model, tmp_path_factory.mktemp("experts") / "onnx", task="text-generation", budget=0)


def _matrices(graph):
    return {each.name: each for each in graph.initializer if ".experts." in each.name and len(each.dims) > 1}


def test_a_token_is_multiplied_by_its_chosen_experts_alone(report, tmp_path):
    with edited(shutil.copy(f"{report.folder}/model.onnx", tmp_path)) as exposed:
        matrices = _matrices(exposed.graph)
        products = [node for node in exposed.graph.node if matrices.keys() & set(node.input)]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in products)

    results = run_graph(tmp_path / "model.onnx", **ONE_TOKEN)

    assert (report.verdict, report.export.route) == ("pass", "repeated_layers")
    assert report.checks[0].weights.matched > 0.999 * report.checks[0].weights.values
    assert [node.op_type for node in products] == ["MatMul"] * LAYERS * 2 * COUNT
    assert sum(len(results[node.output[0]]) for node in products) == LAYERS * 2 * 2
    assert {node.domain for node in exposed.graph.node} == {each.domain for each in exposed.opset_import} == {""}


def _swap(path, suffix, experts=UNUSED, layers=range(LAYERS)):
    with edited(path) as wrong:
        matrices = _matrices(wrong.graph)
        for layer in layers:
            one, other = (matrices[f"model.layers.{layer}.mlp.experts.down_proj.{each}{suffix}"] for each in experts)
            one.raw_data, other.raw_data = other.raw_data, one.raw_data


def test_unused_experts_that_changed_places_in_every_layer_fail(model, report, tmp_path):
    folder = shutil.copytree(report.folder, tmp_path / "onnx")
    _swap(folder / "model.onnx", "_transposed")

    checked = onnxproof.verify(model, folder, budget=0)

    assert all(case.status == "agreed" for case in checked.cases)
    assert [each.weight for each in checked.findings] == [
        f"model.layers.{layer}.mlp.experts.down_proj" for layer in range(LAYERS)
    ]
    assert "of its matrix 10" in checked.findings[0].message


def test_diagnosis_names_the_experts_that_are_wrong(model, report, tmp_path):
    folder = shutil.copytree(report.folder, tmp_path / "onnx")
    _swap(folder / "model.onnx", "_transposed", experts=(0, 1), layers=[2])

    checked = onnxproof.verify(model, folder, budget=0)

    assert {each.module for each in checked.findings} == {"model.layers.2.mlp.experts"}


@pytest.mark.parametrize("storage", ["int8", "int8-static", "q4", pytest.param("w8", marks=pytest.mark.slow)])
def test_every_expert_is_quantised_and_runs_on_no_rows(report, storage, tmp_path):
    lenient = {"max_error": 0.9, "min_cosine": 0.5, "max_kl": 1.0, "min_top1": 0.1}  # random routers are often tied

    small = onnxproof.compress(report.folder, tmp_path / "small", quantize=storage, inputs=SAMPLES, budget=0, **lenient)

    path, check = tmp_path / "small" / "model.onnx", small.checks[-1]
    layers = [each.stored for each in check.compression.layers if ".experts." in each.name]
    codes = [each for each in _matrices(onnx.load(path).graph).values() if np.prod(each.dims) >= 32 * 32 / 2]
    assert (small.verdict, check.twin.verdict) == ("pass", "pass")
    assert layers == [storage] * len(codes) == [storage] * LAYERS * 2 * COUNT
    assert {each.data_type for each in codes} == {
        onnx.TensorProto.INT8 if "int8" in storage else onnx.TensorProto.UINT8
    }
    if storage == "int8":
        [logits] = ReferenceSession(path).run(["logits"], ONE_TOKEN)
        np.testing.assert_allclose(logits, run_graph(path, **ONE_TOKEN)["logits"], atol=0.05)


@pytest.mark.slow
def test_the_search_copes_with_experts_that_calibration_never_reaches_and_the_audit_sees_them(model, report, tmp_path):
    limits = {"max_error": 0.12, "min_cosine": 0.5, "max_kl": 1.0, "min_top1": 0.1}
    small = onnxproof.compress(report.folder, tmp_path / "small", quantize="q4", inputs=SAMPLES, budget=0, **limits)
    compression = small.checks[-1].compression
    stored = {each.name: each.stored for each in compression.layers}
    layer = next(x for x in range(LAYERS) if stored[f"model.layers.{x}.mlp.experts.down_proj.10"] in ("q4", "q8"))
    bits = stored[f"model.layers.{layer}.mlp.experts.down_proj.10"][1:]
    with edited(tmp_path / "small" / "model.onnx") as wrong:
        stale = _matrices(wrong.graph)[f"model.layers.{layer}.mlp.experts.down_proj.10_Q{bits}"]
        stale.raw_data = stale.raw_data[::-1]

    checked = onnxproof.verify(model, tmp_path / "small", inputs=SAMPLES, budget=0, diagnose=False, **limits)

    assert compression.rounds > 0
    assert [each.weight for each in checked.findings] == [f"model.layers.{layer}.mlp.experts.down_proj"]
