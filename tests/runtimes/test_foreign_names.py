"""Binding, on graphs that are only an interface."""

from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from onnxproof import OnnxproofError
from onnxproof.core.graph_names import DYNAMIC_AXES_KEY
from onnxproof.core.signature import Axis, Decoding, Input, Output, Signature
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import cache_name
from onnxproof.targets.discovery import bundle_among

AXES = {"batch_size": Axis("batch", 2), "length": Axis("length", 16)}
IDS, MASK = Input("input_ids", "int64", "tokens", tuple(AXES)), Input("attention_mask", "int64", "mask", tuple(AXES))
SEGMENTS = Input("token_type_ids", "int64", "segments", tuple(AXES))
REPLY = Input("decoder_input_ids", "int64", "tokens", tuple(AXES))
LOGITS = (Output("logits"),)
FILL_MASK = Signature("fill-mask", (IDS, MASK), LOGITS, AXES)
DECODER = Signature("text-generation", (IDS, MASK), LOGITS, AXES, Decoding("input_ids", True, False))
SEQ2SEQ = Signature("text2text-generation", (IDS, MASK, REPLY), LOGITS, AXES, Decoding(REPLY.name, True, True))
TEXT = "input_ids attention_mask"


def graph(inputs, outputs, file="model.onnx", ours=False, shapes=None):
    def value(name):
        shape = (shapes or {}).get(name, ["rows", "length"])
        kind = onnx.TensorProto.INT64 if len(shape) == 2 else onnx.TensorProto.FLOAT
        return onnx.helper.make_tensor_value_info(name, kind, shape)

    ports = ([value(name) for name in names.split()] for names in (inputs, outputs))
    model = onnx.helper.make_model(onnx.helper.make_graph([], "interface", *ports))
    onnx.helper.set_model_props(model, {DYNAMIC_AXES_KEY: "[]"} if ours else {})
    return GraphFile(Path(file), model, {}, ())


def bound(*graphs, signature=FILL_MASK, names=()):
    bundle = bundle_among(Path(), [each.path.name for each in graphs], "here")
    vars(bundle)["graphs"] = list(graphs)
    return bind_candidate(bundle, signature, names)


@pytest.mark.parametrize("name", ["input_ids:0", "serving_default_input_ids:0", "input.input_ids", "input_ids.1"])
def test_a_decorated_name_is_bound_and_announced(name):
    candidate = bound(graph(f"{name} attention_mask", "logits"))
    assert candidate.programs[0].port_for("input_ids").name == name
    assert candidate.notes == [f"model.onnx: the input {name} was bound to input_ids as a known alias."]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("input.cache.layers.11.keys", "past_key_values.11.key"),
        ("cache.cross_attention_cache.layers.0.values", "past_key_values.0.encoder.value"),
        ("cache.self_attention_cache.layers.1.keys", "past_key_values.1.decoder.key"),
        ("past_key_values_2_value", "past_key_values.2.value"),
        ("past_key_3:0", "past_key_values.3.key"),
        ("past_0", None),
        ("cache_position", None),
        ("cache.layers.0.keys.scale", None),
    ],
)
def test_cache_names(theirs, ours):
    assert cache_name(theirs, "past_key_values") == ours


@pytest.mark.parametrize("name", ["last_hidden_state", "token_embeddings", "last_hidden_state:0"])
def test_another_tasks_output_fails_and_suggests_the_task(name):
    (finding,) = bound(graph(TEXT, name)).findings
    assert "lacks the output logits" in finding.message
    assert "--task feature-extraction" in finding.message


@pytest.mark.parametrize("name", ["pooler_output", "hidden_states.3", "present.0.key"])
def test_a_known_name_never_stands_for_another(name):
    assert not bound(graph(TEXT, name)).runnable


@pytest.mark.parametrize("name", ["output", "logits:0"])
def test_a_renamed_output_is_bound_only_in_anothers_graph(name):
    assert bound(graph(TEXT, name)).programs[0].opening_stages[-1].graph.outputs["logits"].name == name
    (finding,) = bound(graph(TEXT, name, ours=True)).findings
    assert f"--map {name}=logits" in finding.message
    assert bound(graph(TEXT, name, ours=True), names=[f"{name}=logits"]).runnable


def test_an_input_that_can_be_none_of_the_originals_fails():
    candidate = bound(graph("input_ids temperature", "logits", shapes={"temperature": [1]}))
    assert [finding.kind for finding in candidate.findings] == ["input_count"]


def test_only_a_sentence_embedder_may_lack_segment_ids():
    signature = Signature("feature-extraction", (IDS, MASK, SEGMENTS), (Output("last_hidden_state"),), AXES)
    assert bound(graph(TEXT, "last_hidden_state"), signature=signature).dropped_inputs == ["token_type_ids"]
    embedder = bound(graph(TEXT, "token_embeddings sentence_embedding"), signature=signature)
    assert embedder.dropped_inputs == []
    assert "the output sentence_embedding" in [each.what for each in embedder.untested]


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        ([], "inputs ids could be input_ids.*--map ids=input_ids"),
        (["ids"], "Write ONNX_NAME=NAME"),
        (["idz=input_ids"], "Did you mean ids"),
        (["ids=input_id"], "Did you mean input_ids"),
        (["input_ids=ids"], "comes first: ids=input_ids"),
        (["ids=logits"], "no input logits"),
        (["ids=input_ids", "ids=attention_mask"], "to both"),
        (["ids=input_ids", "attention_mask=input_ids"], "binds both"),
        (["ids=attention_mask"], "own input attention_mask unfed"),
        ({"ids": 0}, "as strings"),
    ],
)
def test_an_unclear_or_bad_map_is_refused(names, phrase):
    with pytest.raises(OnnxproofError, match=phrase):
        bound(graph("ids attention_mask", "logits"), names=names)


def test_a_decoder_may_name_its_inputs_as_the_whole_model_does():
    decoder = graph("decoder_input_ids attention_mask encoder_outputs.last_hidden_state", "logits", "prefill.onnx")
    candidate = bound(graph(TEXT, "last_hidden_state", "encoder_model.onnx"), decoder, signature=SEQ2SEQ)
    assert list(candidate.programs[0].opening_stages[-1].graph.inputs) == [
        "input_ids",
        "encoder_attention_mask",
        "encoder_hidden_states",
    ]


CACHED = f"{TEXT} past_key_values.0.key", "logits present.0.key"


@pytest.mark.parametrize(
    ("half", "signature", "phrase"),
    [
        (graph(TEXT, "last_hidden_state", "encoder_model.onnx"), SEQ2SEQ, "only an encoder"),
        (graph("input_ids encoder_hidden_states", "logits", "decoder_model.onnx"), SEQ2SEQ, "only a decoder"),
        (graph(*CACHED, shapes={"past_key_values.0.key": ["rows", 2, 7, 8]}), DECODER, "length of its cache"),
        (graph(*CACHED, shapes={"input_ids": ["rows", 7]}), DECODER, "length of its prompt"),
        (graph(f"{TEXT} k0", "logits", shapes={"k0": ["rows", 2, "past", 8]}), DECODER, "k0=past_key_values.0.key"),
    ],
)
def test_graphs_that_cannot_be_stepped_are_not_judged(half, signature, phrase):
    with pytest.raises(OnnxproofError, match=phrase):
        bound(half, signature=signature)


@pytest.mark.parametrize("task", ["text-generation-with-past", "Text_Generation_With_Past"])
def test_a_task_with_past_needs_a_graph_with_a_cache(task):
    (finding,) = bound(graph(TEXT, "logits"), signature=DECODER.for_task(task)).findings
    assert (finding.kind, finding.message.endswith("--task text-generation.")) == ("input_count", True)
    assert bound(graph(TEXT, "logits"), signature=DECODER.for_task("text-generation")).findings == []
    cached = graph(f"{TEXT} past_key_values.0.key", "logits present.0.key")
    assert bound(cached, signature=DECODER.for_task(task)).findings == []
    with pytest.raises(OnnxproofError, match="generates nothing"):
        FILL_MASK.for_task(task)


def test_a_segmenter_needs_its_masks_and_says_that_its_boxes_are_missing(tmp_path):
    from support.library_models import opened
    from support.tiny_models import randomised
    from transformers import DetrConfig, DetrForSegmentation, ResNetConfig

    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [1, 2, 3, 4]}
    layers = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 8))}
    config = DetrConfig(backbone_config=ResNetConfig(embedding_size=8, **stages), d_model=128, num_queries=2, **layers)
    randomised(DetrForSegmentation, config).save_pretrained(tmp_path)
    signature = replace(FILL_MASK, outputs=opened(tmp_path, tmp_path).describe().signature.outputs)
    (finding,) = bound(graph(TEXT, "logits pred_boxes"), signature=signature).findings
    assert finding.output == "pred_masks"
    candidate = bound(graph(TEXT, "logits pred_masks"), signature=signature)
    assert (candidate.findings, [each.what for each in candidate.untested]) == ([], ["the output pred_boxes"])


def test_verify_holds_a_graph_to_the_users_dynamic_axes(tmp_path):
    import torch
    from support.onnx_graphs import save_graph

    import onnxproof

    save_graph(tmp_path / "model.onnx", "net (float[2, 3] input) => (float[2, 3] output) { output = Relu(input) }")
    options = {"inputs": torch.randn(2, 3), "dynamic_axes": {"input": {0: "batch_size"}}}
    report = onnxproof.verify(torch.nn.ReLU(), tmp_path, **options)
    assert [(each.kind, each.axis) for each in report.findings] == [("frozen_axis", "batch_size")]
