"""Causes that kept whole families of models from exporting."""

import copy
from math import prod

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from support.graphs import interface, run_graph
from support.tiny_models import LLAMA, randomised

import onnxproof
from onnxproof.exporters.torch.patches.table import traceable
from onnxproof.sources.hf.loading import class_for_task

ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = LLAMA | ONE_LAYER | {"num_local_experts": 4, "num_experts_per_tok": 2}
TOKENS = torch.randint(3, 99, (3, 21), generator=torch.Generator().manual_seed(0))


def test_a_mixture_of_experts_passes_and_never_copies_its_weights(tmp_path):
    model = randomised(tf.MixtralForCausalLM, tf.MixtralConfig(**EXPERTS))

    report = onnxproof.export(model, tmp_path)

    graph = onnx.load(tmp_path / "model.onnx").graph
    experts = {weight.name for weight in graph.initializer if ".experts." in weight.name and prod(weight.dims) > 999}
    assert report.verdict == "pass"
    assert len(experts) == 2
    assert {node.op_type for node in graph.node if experts & set(node.input)} == {"MatMul"}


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
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_experts_is_replaced_by_one_that_agrees(layout):
    model = randomised(*LAYOUTS[layout]()).requires_grad_(False)
    expected = model(TOKENS).last_hidden_state

    with traceable(model):
        replaced = [type(module).__name__ for module in model.modules() if "forward" in vars(module)]
        actual = model(TOKENS).last_hidden_state

    assert [name[-7:] for name in replaced] == ["Experts"]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("wanted", [1, 3, (6, 2), (None, 4)])
@pytest.mark.parametrize("size", [(1, 1), (2, 5), (7, 12), (31, 13)])
def test_adaptive_pooling_has_the_windows_of_torch(size, wanted):
    pool, image = torch.nn.AdaptiveAvgPool2d(wanted), torch.randn(2, 3, *size)
    patched = copy.deepcopy(pool)

    with traceable(patched):
        torch.testing.assert_close(patched(image), pool(image))


def test_pyramid_pooling_leaves_the_image_size_free(tmp_path):
    backbone = tf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], out_features=["stage1"])
    config = tf.UperNetConfig(backbone_config=backbone, hidden_size=8, pool_scales=[3], use_auxiliary_head=False)
    model = randomised(tf.UperNetForSemanticSegmentation, config)
    image = torch.randn(2, 3, 53, 70)

    onnxproof.export(model, tmp_path, verify=False)

    logits = run_graph(tmp_path / "model.onnx", pixel_values=image)["logits"]
    np.testing.assert_allclose(logits, model(image).logits.detach(), atol=1e-4)


def test_point_prompts_take_their_sizes_from_the_shape_options(tmp_path):
    small = {"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2} | ONE_LAYER
    image = {"image_size": 32, "patch_size": 8}
    config = tf.SamConfig(
        vision_config=small | image | {"output_channels": 32, "num_pos_feats": 16, "global_attn_indexes": [0]},
        prompt_encoder_config=image | {"hidden_size": 32},
        mask_decoder_config=small | {"iou_head_hidden_dim": 16},
    )
    shapes = {"point_batch_size": 5, "nb_points_per_image": 4}

    report = onnxproof.export(randomised(tf.SamModel, config), tmp_path, shapes=shapes)

    inputs, outputs = interface(tmp_path / "model.onnx")
    assert (report.model.task, list(outputs)) == ("mask-generation", ["iou_scores", "pred_masks"])
    assert inputs["input_points"] == ["batch_size", "point_batch_size", "nb_points_per_image", 2]
    assert report.cases[0].shapes["input_points"] == (2, 5, 4, 2)


def test_a_task_with_no_auto_class_finds_its_class_by_name(tmp_path):
    tf.PatchTSTConfig(architectures=["PatchTSTForPrediction"]).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()

    task = onnxproof.detect(tmp_path).task

    assert class_for_task(tf.AutoConfig.from_pretrained(tmp_path), task, False) is tf.PatchTSTForPrediction


class _BranchesOnWidth(tf.ResNetForImageClassification):
    def forward(self, pixel_values, **options):
        return super().forward(-pixel_values if pixel_values.shape[-1] > 30 else pixel_values, **options)


def test_a_model_that_branches_on_the_image_size_gets_one_size(tmp_path):
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", image_size=32)

    report = onnxproof.export(randomised(_BranchesOnWidth, config), tmp_path)

    assert interface(tmp_path / "model.onnx")[0] == {"pixel_values": ["batch_size", 3, 32, 32]}
    assert "image size is fixed at 32 x 32" in report.notes[-1]


class _Awkward(torch.nn.Module):
    def forward(self, x, mask):
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.polar(x[:, 0, :2], x[:, 1, 2:])[:, None]
        return torch.view_as_real(turned).flatten(2) * (1.5 - mask)[..., None]


def test_complex_rotations_and_a_float_less_integers_are_translated(tmp_path):
    assert onnxproof.export(_Awkward(), tmp_path, inputs=(torch.randn(2, 3, 4), torch.tensor([[0, 1, 1], [1, 0, 3]])))


def test_a_decoder_that_masks_padding_ids_only_without_a_cache_is_held_to_its_cached_results(tmp_path):
    half = LLAMA | ONE_LAYER | {"head_dim": 8, "layer_types": ["full_attention"], "pad_token_id": 0, "bos_token_id": 2}
    config = tf.T5GemmaConfig(encoder=half, decoder=half, vocab_size=99)

    assert onnxproof.export(randomised(tf.T5GemmaForConditionalGeneration, config), tmp_path, budget=0)
