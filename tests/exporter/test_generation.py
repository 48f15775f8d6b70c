import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from onnx.helper import make_node
from support.graphs import interface, run_graph
from support.tiny_models import LLAMA, SEQ2SEQ, VIT, randomised, tiny_model, whisper_config

import onnxproof
from onnxproof.sources.hf.inputs import text_axis

B = "batch_size"


def exported(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return model, folder, onnxproof.export(model, folder)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Grouped-query attention, a head size of its own, tied embeddings, and a window on every other layer."""
    layers = {"use_sliding_window": True, "sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}
    config = tf.Qwen3Config(**LLAMA, **layers, tie_word_embeddings=True)
    return exported(randomised(tf.Qwen3ForCausalLM, config), tmp_path_factory)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return exported(tiny_model("text2text-generation"), tmp_path_factory)


def with_fault(export, tmp_path, change, file="model.onnx"):
    model, folder, _ = export
    shutil.copytree(folder, tmp_path / "faulty")
    proto = onnx.load(folder / file)
    change(proto.graph)
    onnx.save(proto, tmp_path / "faulty" / file)
    return onnxproof.verify(model, tmp_path / "faulty")


def feed_instead(graph, name, nodes):
    """Whatever read `name` reads the last of `nodes`."""
    for node in graph.node:
        node.input[:] = [nodes[-1].output[0] if each == name else each for each in node.input]
    for node in reversed(nodes):
        graph.node.insert(0, node)


def test_a_decoder_has_optimums_interface(windowed):
    inputs, outputs = interface(windowed[1] / "model.onnx")
    total = "past_sequence_length + sequence_length"

    cache = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    assert list(inputs) == ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{n}" for n in cache)]
    assert list(outputs) == ["logits", *(f"present.{name}" for name in cache)]
    assert inputs["attention_mask"] == [B, total]
    assert inputs["past_key_values.1.key"] == [B, 2, "past_sequence_length", 12]
    assert outputs["present.1.value"] == [B, 2, total, 12]


def test_decoding_is_checked_on_both_sides_of_the_window(windowed):
    cases = {case.name: case for case in windowed[2].cases}

    assert cases["decode_padded_left"].steps == (7, 1, 1, 1, 1, 1, 1, 1, 1, 3)
    assert {"decode_across_50", "sequence_length=50", "sequence_length=51", "positions_across_128"} <= set(cases)
    assert cases["decode_across_50"].measurements[0].task_metrics["choices_differing"] == 0


def test_tied_embeddings_are_stored_once(windowed):
    weights = onnx.load(windowed[1] / "model.onnx").graph.initializer
    assert [sorted(weight.dims) for weight in weights].count([32, 99]) == 1


def test_the_graph_generates_pytorchs_tokens(windowed):
    model, folder, _ = windowed
    tokens = fed = [5, 17, 42]
    cache = {name: np.zeros((1, 2, 0, 12), np.float32) for name in list(interface(folder / "model.onnx")[0])[3:]}
    for _ in range(6):
        positions = [list(range(len(tokens) - len(fed), len(tokens)))]
        feeds = {"input_ids": [fed], "attention_mask": [[1] * len(tokens)], "position_ids": positions}
        results = run_graph(folder / "model.onnx", **feeds, **cache)
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        fed = [int(results["logits"][0, -1].argmax())]
        tokens = tokens + fed

    assert tokens == model.generate(torch.tensor([[5, 17, 42]]), max_new_tokens=6, do_sample=False)[0].tolist()


def test_positions_that_ignore_the_past_fail_at_the_first_step(windowed, tmp_path):
    def restart_positions(graph):
        first = make_node("ReduceMin", ["position_ids", "last_axis"], ["first"])
        axis = make_node("Constant", [], ["last_axis"], value_ints=[-1])
        feed_instead(graph, "position_ids", [axis, first, make_node("Sub", ["position_ids", "first"], ["restarted"])])

    finding = with_fault(windowed, tmp_path, restart_positions).findings[0]

    assert (finding.kind, finding.step) == ("tolerance", 1)
    assert "decode_from_one_token" in finding.cases
    assert "usual_shape" not in finding.cases


def test_key_and_value_exchanged_fail(windowed, tmp_path):
    def exchange(graph):
        swap = {"past_key_values.1.key": "past_key_values.1.value", "past_key_values.1.value": "past_key_values.1.key"}
        for node in graph.node:
            node.input[:] = [swap.get(name, name) for name in node.input]

    finding = with_fault(windowed, tmp_path, exchange).findings[0]
    assert (finding.kind, finding.step) == ("tolerance", 1)


def test_a_dropped_window_fails_only_beyond_it(windowed, tmp_path):
    model = windowed[0]
    without = tf.Qwen3ForCausalLM(tf.Qwen3Config(**LLAMA, tie_word_embeddings=True)).eval()
    without.load_state_dict(model.state_dict())
    onnxproof.export(without, tmp_path)

    failing = onnxproof.verify(model, tmp_path).findings[0].cases

    assert {"sequence_length=51", "decode_across_50"} <= set(failing)
    assert "sequence_length=50" not in failing


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [3.0] * 6, "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_scaling_that_depends_on_the_length_is_in_the_graph(rope, tmp_path):
    limit = {"original_max_position_embeddings": 64} if rope["rope_type"] == "longrope" else {}
    config = tf.LlamaConfig(**LLAMA | {"num_hidden_layers": 1}, rope_parameters=rope | limit | {"rope_theta": 1e4})

    report = onnxproof.export(randomised(tf.LlamaForCausalLM, config), tmp_path)

    assert "decode_across_128" in [case.name for case in report.cases if case.status == "agreed"]


def test_a_cache_is_sized_by_the_largest_head_where_layers_differ():
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 24}

    axis = text_axis(torch.nn.Identity(), tf.Gemma4TextConfig(**LLAMA, **kinds), 16)

    assert axis.cache_bytes == 2 * 4 * LLAMA["num_key_value_heads"] * 24 * LLAMA["num_hidden_layers"]


def test_a_named_task_has_no_cache(tmp_path):
    model = randomised(tf.GPT2LMHeadModel, tf.GPT2Config(vocab_size=99, n_embd=32, n_head=4, n_layer=1, n_positions=40))

    assert onnxproof.export(model, tmp_path, task="text-generation")
    assert list(interface(tmp_path / "model.onnx")[0]) == ["input_ids", "attention_mask", "position_ids"]
    assert onnxproof.verify(model, tmp_path)


def test_an_encoder_decoder_has_optimums_four_files_and_all_are_run(t5):
    _, folder, report = t5
    own, cross = ([f"{part}.key", f"{part}.value"] for part in ("decoder", "encoder"))
    past = [f"past_key_values.{layer}.{name}" for layer in range(2) for name in own + cross]

    first, later = interface(folder / "decoder_model.onnx"), interface(folder / "decoder_with_past_model.onnx")
    merged = interface(folder / "decoder_model_merged.onnx")
    assert list(first[0]) == ["input_ids", "encoder_hidden_states", "encoder_attention_mask"]
    assert list(later[0]) == ["input_ids", "encoder_attention_mask", *past]
    assert list(later[1]) == ["logits", *(f"present.{layer}.{name}" for layer in range(2) for name in own)]
    assert list(merged[0]) == [*first[0], *past, "use_cache_branch"]
    assert (
        list(merged[1]) == list(first[1]) == ["logits", *(name.replace("past_key_values", "present") for name in past)]
    )
    routes = {measurement.route for case in report.cases for measurement in case.measurements}
    assert routes == {"decoder_model.onnx + decoder_with_past_model.onnx", "decoder_model_merged.onnx"}
    onnx.checker.check_model(folder / "decoder_model_merged.onnx")


def test_the_encoder_mask_lost_in_the_cached_step_fails(t5, tmp_path):
    def lose_mask(graph):
        ones = make_node("Pow", ["encoder_attention_mask", "nothing"], ["all_ones"])
        feed_instead(graph, "encoder_attention_mask", [make_node("Constant", [], ["nothing"], value_int=0), ones])

    (finding,) = with_fault(t5, tmp_path, lose_mask, "decoder_with_past_model.onnx").findings

    assert (finding.kind, finding.step) == ("tolerance", 1)
    assert "decoder_with_past_model.onnx" in finding.route


def test_a_monolith_is_one_graph(tmp_path):
    config = tf.BartConfig(**SEQ2SEQ | {"encoder_layers": 1, "decoder_layers": 1}, max_position_embeddings=40)

    assert onnxproof.export(randomised(tf.BartForConditionalGeneration, config), tmp_path, monolith=True)
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["model.onnx"]
    assert list(interface(tmp_path / "model.onnx")[0]) == ["input_ids", "attention_mask", "decoder_input_ids"]


def test_speech_to_text(tmp_path):
    assert onnxproof.export(randomised(tf.WhisperForConditionalGeneration, whisper_config()), tmp_path)
    assert interface(tmp_path / "encoder_model.onnx") == (
        {"input_features": [B, 8, 40]},
        {"last_hidden_state": [B, 20, 32]},
    )


def test_image_to_text_with_a_decoder_only_model_has_plain_cache_names(tmp_path):
    text = tf.GPT2Config(vocab_size=99, n_embd=16, n_head=4, n_layer=1, n_positions=40)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(tf.ViTConfig(**VIT), text)

    assert onnxproof.export(randomised(tf.VisionEncoderDecoderModel, config), tmp_path)
    later = interface(tmp_path / "decoder_with_past_model.onnx")[0]
    assert list(later) == ["input_ids", "encoder_hidden_states", "past_key_values.0.key", "past_key_values.0.value"]


def test_the_reference_is_the_whole_model_and_not_its_encoder_and_decoder_in_turn(t5):
    def reversing(module, args, kwargs):
        return args, kwargs | ({"input_ids": kwargs["input_ids"].flip(-1)} if "input_ids" in kwargs else {})

    model, folder, _ = t5
    with model.register_forward_pre_hook(reversing, with_kwargs=True):
        assert onnxproof.verify(model, folder, budget=0, diagnose=False).verdict == "fail"
