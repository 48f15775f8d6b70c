import json

import numpy as np
import pytest
from support.library_models import edit_weights, opened, statuses

import onnxproof
from onnxproof import OnnxproofError, TasksManager
from onnxproof.cases.samples import landscape
from onnxproof.core.case import RawBatch

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 1, "num_heads": 2}


def saved(folder, name="test_resnet", classes=5, **model_args):
    import timm

    model = timm.create_model(name, num_classes=classes, **model_args).eval()
    timm.models._hub.save_for_hf(model, folder, model_args=model_args, safe_serialization=True)
    return model


def test_a_loaded_model_exports_with_free_image_sizes(tmp_path):
    model = saved(tmp_path / "resnet", zero_init_last=False)

    report = onnxproof.export(model, tmp_path / "out", budget=2)

    assert report.export.dynamic_axes == ("batch_size", "height", "width")
    assert statuses(report)["real_sample"] == "agreed"
    assert json.loads((tmp_path / "out/config.json").read_text())["num_classes"] == 5


def test_a_folder_gives_the_same_model_and_timms_own_transform(tmp_path):
    import timm
    from PIL import Image

    model = saved(tmp_path / "a: modèl")
    image = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.fromarray(landscape()))

    original = opened(tmp_path / "a: modèl", tmp_path)

    arrays = original.preprocess(RawBatch("real", images=(landscape(),)))
    np.testing.assert_array_equal(arrays["pixel_values"][0], image)
    np.testing.assert_allclose(original.try_inputs(arrays)["logits"], model(image[None]).detach(), atol=1e-6)
    assert TasksManager.get_model_from_task("auto", tmp_path / "a: modèl").fc.weight.equal(model.fc.weight)


@pytest.mark.parametrize(("free", "sides"), [(False, (False, 1)), (True, (True, 8))])
def test_a_transformer_has_the_sizes_that_it_allows(tmp_path, free, sides):
    saved(tmp_path / "vit", "vit_tiny_patch16_224", classes=0, dynamic_img_size=free, **VIT)

    signature = opened(tmp_path / "vit", tmp_path).describe().signature

    assert (signature.axes["height"].dynamic, signature.axes["height"].multiple) == sides
    assert signature.native_sizes["width"] == 32
    assert [output.name for output in signature.outputs] == ["last_hidden_state", "pooler_output"]


def test_missing_and_unused_weights_are_refused_by_name(tmp_path):
    weights, model = tmp_path / "resnet/model.safetensors", saved(tmp_path / "resnet")

    edit_weights(weights, **{"extra.weight": model.fc.bias.detach()})
    with pytest.raises(OnnxproofError, match=r"architecture lacks: extra\.weight"):
        opened(weights.parent, tmp_path)
    edit_weights(weights, drop=["fc.weight"])
    with pytest.raises(OnnxproofError, match=r"would be random: fc\.weight\."):
        opened(weights.parent, tmp_path)


def test_weights_in_an_older_format_are_converted_by_timm(tmp_path):
    patches = saved(tmp_path / "vit", "vit_tiny_patch16_224", **VIT).patch_embed.proj.weight.detach()
    edit_weights(tmp_path / "vit/model.safetensors", **{"patch_embed.proj.weight": patches.flatten(1)})

    assert opened(tmp_path / "vit", tmp_path).module.patch_embed.proj.weight.equal(patches)
