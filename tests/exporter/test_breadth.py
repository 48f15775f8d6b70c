"""Causes that kept whole families of models from exporting."""

import numpy as np
import pytest
import torch
import transformers as tf
from support.graphs import interface, run_graph
from support.tiny_models import LLAMA, randomised

import onnxproof
from onnxproof.exporters.torch.substitutes.table import substituted
from onnxproof.sources.hf.loading import class_for_task

ONE_LAYER = {"num_hidden_layers": 1}


@pytest.mark.parametrize("wanted", [1, 3, (6, 2), (None, 4)])
@pytest.mark.parametrize("size", [(1, 1), (2, 5), (7, 12), (31, 13)])
def test_adaptive_pooling_has_the_windows_of_torch(size, wanted):
    pool, image = torch.nn.AdaptiveAvgPool2d(wanted), torch.randn(2, 3, *size)

    with substituted():
        actual = pool(image)

    torch.testing.assert_close(actual, pool(image))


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
