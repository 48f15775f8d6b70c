"""Diffusion pipelines, with the smallest networks that their classes allow."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from replay.replaying import replay
from support.graph_edits import edited, rewrite_output
from support.quantisers import plain
from support.tiny_pipelines import WIDTH, autoencoder, build_stable_diffusion, clip, tokenizer, unet

import onnxproof
from onnxproof.core.errors import MissingExtraError
from onnxproof.passes.table import PASSES, rewrite


def ports(path):
    graph = onnx.load(path).graph
    return [value.name for value in graph.input], [value.name for value in graph.output]


@pytest.fixture(scope="module")
def stable_diffusion():
    return build_stable_diffusion()


@pytest.fixture(scope="module")
def exported(stable_diffusion, tmp_path_factory):
    return onnxproof.export(stable_diffusion, tmp_path_factory.mktemp("stable_diffusion") / "onnx", budget=0)


@pytest.fixture
def saved(stable_diffusion, tmp_path):
    stable_diffusion.save_pretrained(tmp_path / "pipeline")
    return tmp_path / "pipeline"


def test_stable_diffusion_has_optimums_layout(exported, stable_diffusion):
    folder = Path(exported.folder)
    graphs = {
        "unet": (["sample", "timestep", "encoder_hidden_states"], ["out_sample"]),
        "text_encoder": (["input_ids"], ["last_hidden_state", "pooler_output"]),
        "vae_encoder": (["sample"], ["latent_parameters"]),
        "vae_decoder": (["latent_sample"], ["sample"]),
    }
    assert {part: ports(folder / part / "model.onnx") for part in graphs} == graphs
    listed = {record.path for record in exported.files}
    assert {"model_index.json", "scheduler/scheduler_config.json", "tokenizer/tokenizer_config.json"} <= listed
    assert {f"{part}/config.json" for part in graphs} <= listed
    assert listed | {"onnxproof.json"} == {
        str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()
    }
    assert {"unet/usual_shape", "text_encoder/real_sample", "vae_encoder/real_sample"} <= {
        case.name for case in exported.cases if case.status == "agreed"
    }
    assert exported.model.task == "text-to-image"
    assert {note.partition(": Side files that")[0] for note in exported.notes} == set(graphs)
    assert stable_diffusion.unet.training


@pytest.mark.parametrize("sides", [(8, 8), (7, 10)])
def test_the_unet_takes_sizes_that_its_levels_do_not_divide(exported, stable_diffusion, sides):
    import torch

    inputs = {"sample": torch.randn(1, 4, *sides), "timestep": torch.tensor(500.0)}
    inputs["encoder_hidden_states"] = torch.randn(1, 20, WIDTH)
    session = onnxruntime.InferenceSession(f"{exported.folder}/unet/model.onnx")
    (actual,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    np.testing.assert_allclose(actual, stable_diffusion.unet(**inputs).sample.detach(), atol=1e-4)


def test_verify_names_the_parts_that_are_missing_or_wrong(exported, stable_diffusion, tmp_path):
    folder = shutil.copytree(exported.folder, tmp_path / "onnx")
    shutil.rmtree(folder / "unet")
    model = onnx.load(folder / "vae_decoder" / "model.onnx")
    bias = next(each for each in model.graph.initializer if "conv_out.bias" in each.name)
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + np.float32(0.01), bias.name))
    onnx.save(model, folder / "vae_decoder" / "model.onnx")
    report = onnxproof.verify(stable_diffusion, folder, budget=0, save_cases=tmp_path / "cases")
    assert not (tmp_path / "cases").exists()
    assert "No cases were saved: unet could not be read or run." in report.notes
    assert report.verdict == "fail"
    assert report.reason.startswith("unet: ")
    assert [(each.kind, each.output) for each in report.findings] == [
        ("invalid_graph", None),
        ("tolerance", "vae_decoder/sample"),
    ]
    assert report.findings[1].module == "decoder.conv_out"


@pytest.fixture(scope="module")
def with_variants(exported, stable_diffusion, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    (folder / "prompts.txt").write_text("a cat\nred dog\n" * 4)
    latents = np.random.default_rng(0).normal(size=(2, 4, 8, 8)).astype(np.float32)
    np.savez(folder / "latents.npz", latent_sample=latents)
    options = {"inputs": [folder / "prompts.txt", folder / "latents.npz"], "save_cases": folder / "cases", "budget": 0}
    return onnxproof.export(stable_diffusion, folder / "onnx", layout="hub", dtype="fp16", quantize="int8", **options)


def test_each_network_gets_its_variants_and_its_own_samples(with_variants):
    checks = {each.name: each for each in with_variants.checks}
    networks = ("unet", "text_encoder", "vae_decoder", "vae_encoder")
    assert list(checks) == [f"{network}/{variant}" for network in networks for variant in ("fp32", "fp16", "int8")]
    assert checks["unet/fp16"].files == ("unet/onnx/model_fp16.onnx",)
    assert checks["unet/int8"].agreement
    given = {"prompts.txt:1-8", "latents.npz"}
    assert {name: given & {case.name for case in checks[f"{name}/int8"].cases} for name in networks} == {
        "unet": set(),
        "text_encoder": {"prompts.txt:1-8"},
        "vae_decoder": {"latents.npz"},
        "vae_encoder": set(),
    }
    assert not any("cut" in each.why for each in with_variants.untested)


def test_a_pipelines_cases_replay_on_a_copy_and_name_its_wrong_graph(with_variants, tmp_path):
    folder = shutil.copytree(with_variants.folder, tmp_path / "copy")
    with edited(folder / "vae_decoder" / "onnx" / "model_fp16.onnx") as model:
        rewrite_output(model, "sample", "wrong = Neg(right)")
    report = replay(Path(with_variants.folder).with_name("cases"), folder)
    assert len(report.checks) == 12
    assert [each.name for each in report.checks if each.verdict != "pass"] == ["vae_decoder/fp16"]
    assert (report.verdict, report.findings[0].output) == ("fail", "vae_decoder/sample")


def test_one_networks_cases_hold_its_variants_to_the_users_tolerance(with_variants):
    report = replay(Path(with_variants.folder).with_name("cases") / "vae_decoder", atol={"sample": 1e-4})
    assert [(each.name, each.verdict) for each in report.checks] == [
        ("fp32", "pass"),
        ("fp16", "fail"),
        ("int8", "fail"),
    ]


def test_sdxl_adds_conditions_and_hidden_states(tmp_path):
    from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline

    denoiser = unet(
        block_out_channels=(WIDTH,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=2 * WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + WIDTH,
    )
    # The autoencoder is that of Stable Diffusion, and the refiner has no first text encoder either.
    parts = (autoencoder(), None, clip(projected=True), None, tokenizer(), denoiser, EulerDiscreteScheduler())
    onnxproof.export(StableDiffusionXLPipeline(*parts), tmp_path, task="stable-diffusion-xl", budget=0)
    assert ports(tmp_path / "unet" / "model.onnx")[0][-2:] == ["text_embeds", "time_ids"]
    outputs = ports(tmp_path / "text_encoder_2" / "model.onnx")[1]
    assert outputs == ["text_embeds", "last_hidden_state", "hidden_states.0", "hidden_states.1"]


def test_a_transformer_pipeline(tmp_path):
    from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline

    widths = dict.fromkeys(("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), WIDTH)
    sizes = {"sample_size": 8, "in_channels": 4, "out_channels": 4, "pos_embed_max_size": 12}
    denoiser = SD3Transformer2DModel(num_layers=1, attention_head_dim=4, num_attention_heads=2, **widths, **sizes)
    pipeline = StableDiffusion3Pipeline(denoiser, FlowMatchEulerDiscreteScheduler(), *[None] * 7)
    report = onnxproof.export(pipeline, tmp_path, budget=0)
    inputs = ["hidden_states", "encoder_hidden_states", "pooled_projections", "timestep"]
    assert ports(tmp_path / "transformer" / "model.onnx") == (inputs, ["out_hidden_states"])
    assert "transformer/height" in report.export.dynamic_axes


def test_a_flux_transformer_takes_packed_latents_with_their_places(tmp_path):
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

    widths = dict.fromkeys(("joint_attention_dim", "pooled_projection_dim"), WIDTH)
    sizes = {"in_channels": 16, "attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    denoiser = FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True, **widths, **sizes)
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), *[None] * 5, transformer=denoiser)
    report = onnxproof.export(pipeline, tmp_path, budget=0)
    inputs = ["hidden_states", "encoder_hidden_states", "pooled_projections", "timestep", "txt_ids", "img_ids"]
    assert ports(tmp_path / "transformer" / "model.onnx") == ([*inputs, "guidance"], ["out_hidden_states"])
    assert "transformer/packed_height_width" in report.export.dynamic_axes


def test_an_unconditional_pipeline_from_its_folder(tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    denoiser = UNet2DModel(8, block_out_channels=(WIDTH,), layers_per_block=1, norm_num_groups=2, **blocks)
    DDPMPipeline(denoiser.half(), DDPMScheduler()).save_pretrained(tmp_path / "pipeline", variant="fp16")
    report = onnxproof.export(tmp_path / "pipeline", tmp_path / "onnx", atol={"unet/out_sample": 1e-3}, budget=0)
    assert report.model.task == "unconditional-image-generation"
    assert {each.rule for case in report.cases for each in case.measurements} == {"user"}
    assert ports(tmp_path / "onnx" / "unet" / "model.onnx") == (["sample", "timestep"], ["out_sample"])
    assert (tmp_path / "onnx" / "scheduler" / "scheduler_config.json").is_file()


@pytest.mark.parametrize(("part", "file"), [("unet", "diffusion_pytorch_model"), ("text_encoder", "model")])
def test_missing_weights_are_refused_by_name(saved, part, file):
    from dataclasses import replace

    from safetensors.numpy import load_file, save_file

    from onnxproof.core.options import LoadOptions
    from onnxproof.sources.diffusion.loading import load_checkpoint

    checkpoint = replace(onnxproof.detect(saved), weights=(f"{part}/{file}.safetensors",))
    assert load_checkpoint(checkpoint, LoadOptions(part=part), saved).describe().signature.outputs
    weights = load_file(saved / checkpoint.weights[0])
    lost = min(weights)
    del weights[lost]
    save_file(weights, saved / checkpoint.weights[0], {"format": "pt"})
    with pytest.raises(onnxproof.OnnxproofError, match=f"would be random: .*{lost}"):
        load_checkpoint(checkpoint, LoadOptions(part=part), saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "fill-mask"}, "does not serve fill-mask"),
        ({"monolith": True}, "Drop --monolith"),
        ({"inputs": {"pixel_values": np.ones((1, 3, 8, 8))}}, "No network of .* takes"),
        ({"atol": {"out_sample": 1}}, "put the network first"),
        ({"val_range": {"sample": (0, 1)}}, "are for one network"),
    ],
)
def test_options_that_do_not_suit_a_pipeline(saved, tmp_path, options, message):
    with pytest.raises(onnxproof.OnnxproofError, match=message):
        onnxproof.export(saved, tmp_path / "onnx", **options)


def test_incomplete_and_unknown_pipelines_are_refused_at_once(saved, tmp_path):
    shutil.rmtree(saved / "vae")
    with pytest.raises(onnxproof.OnnxproofError, match="lacks the weights of vae"):
        onnxproof.export(saved, tmp_path / "onnx")
    index = json.loads((saved / "model_index.json").read_text()) | {"controlnet": ["diffusers", "ControlNetModel"]}
    (saved / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(onnxproof.OnnxproofError, match="a controlnet of the class ControlNetModel"):
        onnxproof.export(saved, tmp_path / "onnx")


def test_a_missing_extra_gives_the_install_command(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxproof.sources.load.find_spec", lambda name: name != "diffusers" or None)
    with pytest.raises(MissingExtraError, match=r"onnxproof\[diffusers\]"):
        onnxproof.export(saved, tmp_path / "onnx")


@pytest.mark.parametrize(("name", "error"), [("fp16", 3e-3), ("int8", 0.05), ("q4", 0.25), ("O2", 1e-5)])
@pytest.mark.parametrize("network", ["text_encoder", "unet", "vae_decoder"])
def test_each_pass_keeps_each_network_close_to_float32(network, name, error, exported, tmp_path):
    source, target = Path(exported.folder, network, "model.onnx"), tmp_path / "model.onnx"
    random, session = np.random.default_rng(0), onnxruntime.InferenceSession(source)
    latents, text = (random.normal(size=shape).astype(np.float32) for shape in ((2, 4, 8, 6), (2, 5, WIDTH)))
    known = {"input_ids": random.integers(0, 50, (2, 5)), "timestep": np.array(981, np.float32)}
    known |= {"sample": latents, "latent_sample": latents, "encoder_hidden_states": text}
    feeds = {each.name: known[each.name] for each in session.get_inputs()}

    if name in PASSES:
        rewrite(tmp_path, name, source, target, {})
    else:
        plain(shutil.copyfile(source, tmp_path / "float32.onnx"), target, name)

    results = onnxruntime.InferenceSession(target).run(None, feeds)
    for actual, expected in zip(results, session.run(None, feeds), strict=True):
        assert np.linalg.norm(actual - expected) <= error * np.linalg.norm(expected)
