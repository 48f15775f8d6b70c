import json
import shutil

import numpy as np
import onnx
import peft
import pytest
import torch
import transformers as tf
from onnx import parser
from PIL import Image
from support import multimodal
from support.graphs import interface, run_graph
from support.in_process import in_process  # noqa: F401
from support.tiny_models import TOWER, VIT, randomised, whisper_config

import onnxproof
from onnxproof.core.case import ChatSample, Message
from onnxproof.core.text import silent
from onnxproof.sources.hf.processors import Processors
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.replay import replay_cases

pytestmark = pytest.mark.usefixtures("in_process")

DECODER, ENCODER, TABLE = "decoder_model_merged.onnx", "vision_encoder.onnx", "embed_tokens.onnx"
CHEAP = {"budget": 0.01}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return multimodal.save_idefics3(multimodal.idefics3(), tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def model(checkpoint):
    return tf.AutoModelForImageTextToText.from_pretrained(checkpoint)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "onnx"
    return folder, onnxproof.export(model, folder, **CHEAP)


def with_wrong(folder, tmp_path, file, name, *lines):
    """A copy in which that input is read, or that output given, as `wrong`, which `lines` make of `right`."""
    copy = shutil.copytree(folder, tmp_path / "faulty")
    proto = onnx.load(copy / file)
    graph = proto.graph
    is_input = any(value.name == name for value in graph.input)
    inner, spelled = ("wrong", "right") if is_input else ("right", "wrong")
    for node in graph.node:
        node.input[:] = [inner if each == name else each for each in node.input]
        node.output[:] = [inner if each == name else each for each in node.output]
    start = 0 if is_input else len(graph.node)
    for offset, line in enumerate(lines):
        node = parser.parse_node(line)
        node.input[:], node.output[:] = (
            [name if x == spelled else x for x in side] for side in (node.input, node.output)
        )
        graph.node.insert(start + offset, node)
    onnx.save(proto, copy / file)
    return copy


def replayed(cases, graphs):
    return replay_cases(cases, str(graphs), CheckOptions(), silent).verdict


def reversed_along(axis):
    constants = {"start": -1, "end": -(2**40), "axis": axis}
    lines = (f"{name} = Constant<value_ints = [{value}]>()" for name, value in constants.items())
    return *lines, "wrong = Slice(right, start, end, axis, start)"


def test_it_is_detected_and_becomes_three_graphs_that_clients_know(checkpoint, exported):
    folder, report = exported

    assert onnxproof.detect(checkpoint).task == "image-text-to-text"
    assert {path.name for path in folder.glob("*.onnx")} == {DECODER, ENCODER, TABLE}
    assert interface(folder / ENCODER) == (
        {
            "pixel_values": ["batch_size", "num_tiles", 3, 32, 32],
            "pixel_attention_mask": ["batch_size", "num_tiles", 32, 32],
        },
        {"image_features": ["num_image_features", 32]},
    )
    assert list(interface(folder / DECODER)[0])[:3] == ["inputs_embeds", "attention_mask", "position_ids"]
    agreed = {case.name for case in report.cases if case.status == "agreed"}
    assert {"one_image", "images_of_different_sizes", "padded_batch_with_images", "real_chat"} <= agreed


def test_features_in_another_order_fail_in_the_encoder_and_replay(model, exported, tmp_path):
    faulty = with_wrong(exported[0], tmp_path, ENCODER, "image_features", *reversed_along(0))

    report = onnxproof.verify(model, faulty, save_cases=tmp_path / "cases", **CHEAP)

    finding = report.findings[0]
    assert (report.verdict, finding.graph) == ("fail", ENCODER)
    assert "in another order" in finding.cause
    assert finding.condition == "only with images"
    assert replayed(tmp_path / "cases", faulty) == "fail"
    assert replayed(tmp_path / "cases", exported[0]) == "pass"


def test_another_exporters_encoder_is_judged_by_the_logits(model, exported, tmp_path):
    faulty = with_wrong(exported[0], tmp_path, ENCODER, "pixel_values", *reversed_along(1))
    for path in faulty.glob("*.onnx"):
        proto = onnx.load(path)
        proto.producer_name = "another"
        del proto.metadata_props[:]
        onnx.save(proto, path)

    report = onnxproof.verify(model, faulty, diagnose=False, **CHEAP)

    assert [(each.kind, each.output) for each in report.findings] == [("tolerance", "logits")]
    assert "one_image" not in report.findings[0].cases


def test_an_encoder_for_one_row_is_fed_singly(model, exported, tmp_path):
    copy = shutil.copytree(exported[0], tmp_path / "copy")
    proto = onnx.load(copy / ENCODER)
    for value in proto.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(proto, copy / ENCODER)

    report = onnxproof.verify(model, copy, **CHEAP)

    assert report.verdict == "pass"
    assert "images in a batch" in {each.what for each in report.untested}


@pytest.mark.parametrize(
    ("file", "key"), [("config.json", "image_token_id"), ("processor_config.json", "image_seq_len")]
)
def test_side_files_that_would_misplace_the_features_fail(model, exported, tmp_path, file, key):
    copy = shutil.copytree(exported[0], tmp_path / "copy")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | {key: 5}))

    findings = onnxproof.verify(model, copy, **CHEAP).findings

    assert [(each.kind, each.file) for each in findings] == [("side_files", file)]


def test_a_folder_without_its_encoder_is_refused_and_its_language_model_passes(model, exported, tmp_path):
    copy = shutil.copytree(exported[0], tmp_path / "copy")
    (copy / ENCODER).unlink()

    with pytest.raises(onnxproof.OnnxproofError, match=r"needs vision_encoder\.onnx.*--task text-generation"):
        onnxproof.verify(model, copy)
    assert onnxproof.verify(model, copy, task="text-generation", **CHEAP).verdict == "pass"


def test_a_plain_text_is_given_as_a_turn_of_a_chat(checkpoint):
    processors = Processors(checkpoint, trust_remote_code=False)
    chat = ChatSample("chat", (Message("user", ("what is this",)),))

    [row] = processors.encode_texts((processors.as_message("what is this"),), (), None, left=True)["input_ids"]

    [whole] = processors.encode_chat(chat, is_multimodal=True)["input_ids"]
    assert row.tolist() == whole[: len(row)].tolist() != processors.tokenizer.encode("what is this")


def test_chats_and_pictures_of_the_user_become_cases(model, exported, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 90, 3), np.uint8)).save(tmp_path / "a.png")
    content = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "what is in this picture"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": content}]}))

    report = onnxproof.verify(model, exported[0], inputs=[tmp_path / "chats.jsonl", tmp_path / "a.png"], **CHEAP)

    shapes = {case.name: case.shapes for case in report.cases if case.status == "agreed"}
    assert shapes["chats.jsonl:1"]["pixel_values"] == shapes["a.png"]["pixel_values"] == (1, 3, 3, 32, 32)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quantize": "w8"}, {"dtype": "fp16"}, {"fuse": True, "layout": "hub"}], ids=str)
def test_it_takes_the_other_flags(model, options, tmp_path):
    assert onnxproof.export(model, tmp_path, **options, **CHEAP).verdict == "pass"


@pytest.mark.slow
def test_an_adapter_for_text_is_merged_into_the_whole_model(checkpoint, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    base = tf.AutoModelForImageTextToText.from_pretrained(checkpoint)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")

    report = onnxproof.export(tmp_path / "adapter", tmp_path / "onnx", **CHEAP)

    assert (report.verdict, report.model.task) == ("pass", "image-text-to-text")


@pytest.mark.slow
def test_the_language_model_alone_is_a_plain_decoder(checkpoint, tmp_path):
    onnxproof.export(checkpoint, tmp_path, task="text-generation-with-past", **CHEAP)

    assert [path.name for path in tmp_path.glob("*.onnx")] == ["model.onnx"]


@pytest.mark.slow
def test_positions_that_ignore_the_grid_fail_only_with_images(tmp_path):
    model = multimodal.qwen3_vl()
    onnxproof.export(model, tmp_path / "onnx", **CHEAP)
    first_row = "rows = Constant<value_ints = [0, 0, 0]>()", "wrong = Gather(right, rows)"
    faulty = with_wrong(tmp_path / "onnx", tmp_path, DECODER, "position_ids", *first_row)

    report = onnxproof.verify(model, faulty, diagnose=False, **CHEAP)

    assert interface(tmp_path / "onnx" / DECODER)[0]["position_ids"][0] == 3
    assert {case.name for case in report.cases if case.status == "differed"} == {
        case.name for case in report.cases if "pixel_values" in case.shapes
    }


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "width", "takes_types"), [("optimum", 32, True), ("hub", 33, False)])
def test_two_way_attention_over_an_image_reaches_the_decoder(layout, width, takes_types, tmp_path):
    onnxproof.export(multimodal.gemma3(), tmp_path, layout=layout, **CHEAP)

    inputs, _ = interface(next(tmp_path.rglob(DECODER)))
    assert (inputs["inputs_embeds"][-1], "token_type_ids" in inputs) == (width, takes_types)


@pytest.mark.slow
def test_audio_has_an_encoder_of_its_own(tmp_path):
    report = onnxproof.export(multimodal.voxtral(), tmp_path, **CHEAP)

    assert report.model.task == "audio-text-to-text"
    assert list(interface(tmp_path / "audio_encoder.onnx")[0]) == ["audio_values"]


def test_a_model_that_attends_across_to_its_images_is_refused_with_a_next_step(tmp_path):
    text = multimodal.TEXT | {"cross_attention_layers": [1], "num_hidden_layers": 2}
    tower = {"hidden_size": 16, "attention_heads": 2, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
    tower |= {
        "num_hidden_layers": 1,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 32,
    }
    config = tf.MllamaConfig(text_config=text, vision_config=tower, image_token_index=multimodal.IMAGE)

    with pytest.raises(onnxproof.OnnxproofError, match=r"\(mllama\).*--task text-generation-with-past"):
        onnxproof.export(tf.MllamaForConditionalGeneration(config).eval(), tmp_path)


@pytest.mark.parametrize("kind", ["image", pytest.param("text", marks=pytest.mark.slow)])
def test_one_tower_gives_its_projected_embedding(kind, tmp_path):
    model = randomised(tf.CLIPModel, tf.CLIPConfig(text_config=TOWER, vision_config=VIT, projection_dim=12))
    tokens = {"input_ids": torch.tensor([[97, 5, 98]]), "attention_mask": torch.ones(1, 3, dtype=torch.long)}
    inputs = {"pixel_values": torch.rand(1, 3, 32, 32)} if kind == "image" else tokens

    report = onnxproof.export(model, tmp_path, task=f"{kind}-feature-extraction", **CHEAP)

    actual = run_graph(tmp_path / "model.onnx", **{name: each.numpy() for name, each in inputs.items()})
    desired = getattr(model, f"get_{kind}_features")(**inputs).pooler_output.detach()
    np.testing.assert_allclose(actual[f"{kind}_embeds"], desired, atol=1e-5)
    assert report.model.task == f"{kind}-feature-extraction"


@pytest.mark.slow
def test_whisper_gives_its_cross_attention_weights_and_wrong_ones_fail(tmp_path):
    config = whisper_config()
    config.decoder_layers = 5
    model = randomised(tf.WhisperForConditionalGeneration, config)
    report = onnxproof.export(model, tmp_path / "onnx", cross_attentions=True, **CHEAP)
    later = "decoder_with_past_model.onnx"
    faulty = with_wrong(tmp_path / "onnx", tmp_path, later, "cross_attentions.3", *reversed_along(3))

    findings = onnxproof.verify(model, faulty, diagnose=False, **CHEAP).findings

    assert report.export.repeated
    assert {f"cross_attentions.{layer}" for layer in range(5)} <= set(interface(tmp_path / "onnx" / DECODER)[1])
    assert "cross_attentions.3" in {each.output for each in findings}
