"""Windows, rotary switches and limits that the budget cannot pay for: a tiny budget makes a tiny model a large one."""

import numpy as np
import pytest
import torch
import transformers as tf
from onnx import helper, numpy_helper, parser
from replay.replaying import replay
from runtimes.foreign_graphs import trace
from support.graph_edits import edited
from support.quantisers import dynamic
from support.tiny_models import LLAMA, TEXT, randomised

import onnxproof
from onnxproof.cases import plan

TINY = 1e-6
WINDOW, SWITCH, LIMIT = 200, 512, 2048


def decoder(window=WINDOW, switch=SWITCH):
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6, "factor": 4.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch, **factors}
    layers = {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    config = tf.Qwen3Config(
        **LLAMA | {"max_position_embeddings": LIMIT, "num_hidden_layers": 3},
        **layers,
        sliding_window=window,
        rope_parameters=rope,
    )
    return randomised(tf.Qwen3ForCausalLM, config)


def agreed(report):
    return {case.name for case in report.cases if case.status == "agreed"}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return onnxproof.export(decoder(), folder / "onnx", budget=TINY)


def test_a_sound_decoder_crosses_everything_on_a_made_up_cache(exported):
    assert exported.verdict == "pass"
    crossed = {f"made_up_cache_across_{size}" for size in (WINDOW, SWITCH, LIMIT)}
    assert {*crossed, f"made_up_cache_beyond_{WINDOW}"} <= agreed(exported)
    assert not [each for each in exported.untested if any(str(n) in each.what for n in (WINDOW, SWITCH, LIMIT))]


def test_a_window_that_is_one_too_wide_fails_at_its_first_length_and_again_in_a_replay(exported, tmp_path):
    report = onnxproof.verify(decoder(window=WINDOW - 1), exported.folder, budget=TINY, save_cases=tmp_path / "cases")

    assert report.verdict == "fail"
    finding = report.findings[0]
    assert f"agrees up to sequence_length {WINDOW - 1}, differs from {WINDOW}" in finding.condition
    assert finding.module.startswith("model.layers.1")
    replayed = replay(tmp_path / "cases", exported.folder)
    assert f"made_up_cache_across_{WINDOW - 1}" in replayed.findings[0].cases
    assert f"made_up_cache_across_{LIMIT}" in {case.name for case in replayed.cases}


def test_a_rotary_switch_at_another_length_fails(exported):
    report = onnxproof.verify(decoder(switch=SWITCH // 2), exported.folder, budget=TINY, diagnose=False)
    assert f"made_up_cache_across_{SWITCH // 2}" in report.findings[0].cases


@pytest.mark.parametrize(("window", "verdict"), [(WINDOW, "pass"), (WINDOW - 1, "fail")])
def test_the_first_layers_step_on_a_cache_that_is_too_large_for_all(exported, monkeypatch, window, verdict):
    of_all_layers = 3 * 2 * 2 * 12 * 4 * WINDOW
    monkeypatch.setattr(plan, "_CACHE_BYTES", of_all_layers - 1)
    report = onnxproof.verify(decoder(window), exported.folder, budget=TINY)

    status = {case.name: case.status for case in report.cases}[f"first_layers(made_up_cache_across_{window})"]
    assert (report.verdict, status) == (verdict, "agreed" if verdict == "pass" else "differed")


def encoder(window):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
    sizes = {"num_hidden_layers": 4, "global_attn_every_n_layers": 2, "max_position_embeddings": 400}
    return randomised(tf.ModernBertModel, tf.ModernBertConfig(**TEXT | sizes, **tokens, local_attention=window))


@pytest.fixture(scope="module")
def encoder_graph(tmp_path_factory):
    samples = {"input_ids": torch.ones(2, 7, dtype=torch.int64), "attention_mask": torch.ones(2, 7, dtype=torch.int64)}
    samples["attention_mask"][0, 5:] = 0
    model = encoder(window=300)
    model.set_attn_implementation("eager")
    return trace(model, tmp_path_factory.mktemp("encoder") / "model.onnx", samples, ["last_hidden_state"])


def test_an_encoder_with_too_wide_a_window_fails_in_its_first_layers(encoder_graph):
    report = onnxproof.verify(encoder(window=200), encoder_graph, budget=TINY)
    assert report.verdict == "fail"
    assert report.findings[0].case.startswith("first_layers(")


def test_a_sound_encoder_passes_in_its_first_layers_and_the_rest_is_listed(encoder_graph, tmp_path):
    report = onnxproof.verify(encoder(window=300), encoder_graph, budget=TINY, report=tmp_path / "report.html")

    assert report.verdict == "pass"
    assert "first_layers(sequence_length=401)" in agreed(report)
    assert "sequence_length=401 beyond the first layers" in {each.what for each in report.untested}


def test_a_quantised_encoder_that_crashes_on_a_long_input_fails(encoder_graph, tmp_path):
    path = dynamic(encoder_graph, tmp_path / "int8.onnx")
    with edited(path) as model:
        rows = helper.make_node("Constant", [], ["rows"], value=numpy_helper.from_array(np.arange(350)))
        for node in model.graph.node:
            node.input[:] = ["looked_up" if name == "input_ids" else name for name in node.input]
        lookup = """
            length = Shape<start = 1>(input_ids)  zero = Constant<value_int = 0>()  place = Gather(rows, length)
            nothing = Mul(place, zero)  looked_up = Add(input_ids, nothing)"""
        nodes = [rows, *parser.parse_graph(f"g () => () {{ {lookup} }}").node, *model.graph.node]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)

    report = onnxproof.verify(encoder(window=300), path, budget=TINY, diagnose=False)

    assert [(each.kind, each.in_twin) for each in report.findings] == [("crash", True)]
