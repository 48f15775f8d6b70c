"""`--layout genai` and `--runtime genai` for vision-language models."""

import json
import os
import shutil
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from support import multimodal
from support.genai_families import save_checkpoint
from support.in_process import in_process  # noqa: F401

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.cases.samples import landscape
from onnxproof.core.signature import Decoding, Input, Media, Signature
from onnxproof.side_files.comparison import Comparison
from onnxproof.side_files.folder import SideFolder
from onnxproof.side_files.genai import GENAI
from onnxproof.side_files.table import compare_folder
from onnxproof.targets.discovery import find_bundle
from onnxproof.targets.side_files import client_files

pytestmark = pytest.mark.usefixtures("in_process")

CONFIG, PROCESSOR = "genai_config.json", "genai_image_processor.json"
MOBIUS = {"vision": "vision/model.onnx", "embedding": "embedding/model.onnx", "decoder": "decoder/model.onnx"}
TYPES = ["gemma3", "qwen3_vl", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_5"]
NEW_TOKENS = 8


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Gives a model type's model, its folder and the report."""
    made = {}

    def of(model_type):
        if model_type not in made:
            checkpoint = save_checkpoint(model_type, tmp_path_factory.mktemp(model_type) / "checkpoint")
            model, folder = tf.AutoModelForImageTextToText.from_pretrained(checkpoint), checkpoint.parent / "out"
            options = {"runtime": ["onnxruntime", "genai"], "budget": 1e-6, "diagnose": False}
            made[model_type] = model, folder, onnxproof.export(model, folder, layout="genai", **options)
        return made[model_type]

    return of


def answer_of_genai(folder, prompt, paths):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    genai = import_module("onnxruntime_genai")
    model = genai.Model(str(folder))
    inputs = model.create_multimodal_processor()(prompt, images=genai.Images.open(*map(str, paths)))
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=inputs["input_ids"].shape()[1] + NEW_TOKENS)
    generator = genai.Generator(model, options)
    generator.set_inputs(inputs)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist(), inputs["pixel_values"].as_numpy().copy()


def side_outcome(model, folder):
    original, copy = (SideFolder(client_files(each), folder.parent) for each in (folder.parent / "checkpoint", folder))
    tokens, decoding = Input("input_ids", "int64", "tokens", (1, "length")), Decoding("input_ids", True, False)
    media = Media("image", (), model.config.image_token_id, 32)
    comparison = Comparison(original, copy, Signature("image-text-to-text", (tokens,), (), {}, decoding, media=media))
    compare_folder(comparison, [GENAI])
    return comparison.outcome


def changed(folder, file, place, value):
    copy = shutil.copytree(folder, folder.with_name("copy"), dirs_exist_ok=True)
    config = section = json.loads((copy / file).read_text())
    *sections, key = (int(name) if name.isdecimal() else name for name in place.split("/"))
    for name in sections:
        section = section[name]
    section[key] = value
    (copy / file).write_text(json.dumps(config))
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_genai_gives_pytorchs_answer_about_a_picture(export, model_type, tmp_path):
    model, folder, report = export(model_type)

    assert report.verdict == "pass", report.reason
    assert report.checks[0].export.fusion.operators
    in_genai = {case.name for case in report.cases if any(each.runtime == "genai" for each in case.measurements)}
    assert in_genai >= {"usual_shape", "decode_padded_right", "one_image", "images_of_different_sizes", "real_chat"}
    processor, picture = tf.AutoProcessor.from_pretrained(folder), Image.fromarray(landscape(40, 56))
    picture.save(tmp_path / "picture.png")
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=picture, return_tensors="pt")
    with torch.no_grad():
        expected = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
    tokens, pixels = answer_of_genai(folder, prompt, [tmp_path / "picture.png"])
    np.testing.assert_allclose(pixels.reshape(inputs["pixel_values"].shape), inputs["pixel_values"], atol=0.03)
    assert tokens == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "place", "value", "words"),
    [
        (CONFIG, "model/type", "gemma3", "the original is qwen3_vl"),
        (CONFIG, "model/decoder/hidden_size", 32, "hidden_size 32 where the graph has 64"),
        (CONFIG, "model/vision_start_token_id", 9, "vision_start_token_id 9"),
        (CONFIG, "model/vision/spatial_merge_size", 1, "spatial_merge_size 1"),
        (CONFIG, "model/vision/filename", "vision.onnx", "not in the folder"),
        (CONFIG, "model/vision/config_filename", "images.json", "not in the folder"),
        (CONFIG, "model/embedding/inputs/image_features", "features", "embed_tokens.onnx lacks"),
        (PROCESSOR, "processor/transforms/3/operation/attrs/mean", [0.5, 0.5, 0.5], "mean [0.5"),
        (PROCESSOR, "processor/transforms/3/operation/attrs/qwen3_vl", 1, "red and blue"),
        (PROCESSOR, "processor/transforms/4/operation/attrs/patch_size", 8, "patch_size 8"),
        (PROCESSOR, "processor", {}, "is no config"),
    ],
)
def test_a_wrong_section_or_image_processor_is_a_finding(export, file, place, value, words):
    model, folder, _ = export("qwen3_vl")
    (finding,) = side_outcome(model, changed(folder, file, place, value)).findings

    assert finding.file == file
    assert words in finding.message


@pytest.mark.slow
def test_another_resolution_is_a_note(export):
    model, folder, _ = export("qwen3_vl")
    outcome = side_outcome(model, changed(folder, PROCESSOR, "processor/transforms/1/operation/attrs/max_pixels", 999))

    assert not outcome.findings
    assert "max_pixels 999" in outcome.notes[0]


@pytest.mark.slow
def test_verify_runs_a_folder_with_other_file_names(export, tmp_path):
    model, folder, _ = export("gemma3")
    copy = shutil.copytree(folder, tmp_path / "copy")
    config = json.loads((copy / CONFIG).read_text())
    for section, name in MOBIUS.items():
        (copy / section).mkdir()
        (copy / config["model"][section]["filename"]).rename(copy / name)
        config["model"][section]["filename"] = name
    (copy / CONFIG).write_text(json.dumps(config))
    report = onnxproof.verify(model, copy, runtime="genai", budget=0, diagnose=False)

    assert report.verdict == "pass", report.reason


def test_the_graphs_are_those_that_the_config_names(tmp_path):
    (tmp_path / CONFIG).write_text(json.dumps({"model": {key: {"filename": name} for key, name in MOBIUS.items()}}))
    for name in ("decoder", "embedding"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.onnx").touch()
    bundle = find_bundle(tmp_path)

    assert [path.parent.name for path in bundle.paths] == list(MOBIUS)
    assert "vision/model.onnx is missing" in str(bundle.fault)


def test_another_family_is_refused_before_its_weights_are_loaded(tmp_path, monkeypatch):
    multimodal.idefics3().save_pretrained(tmp_path / "model")
    monkeypatch.setattr("onnxproof.workflows.export._export_network", None)

    with pytest.raises(OnnxproofError, match=r"this model is idefics3\. Use --layout optimum or hub"):
        onnxproof.export(tmp_path / "model", tmp_path / "out", layout="genai")


@pytest.mark.slow
def test_the_language_model_of_another_family_runs_in_genai(tmp_path):
    options = {"task": "text-generation-with-past", "layout": "genai", "runtime": "genai", "budget": 0}
    report = onnxproof.export(multimodal.idefics3(), tmp_path / "out", **options)

    assert report.verdict == "pass", report.reason
