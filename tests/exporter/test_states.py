"""State-space and hybrid decoders, with their convolution and recurrent states."""

import json
from collections import Counter
from math import inf

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers as tf
from faults.planted import states as planted
from support.graphs import interface
from support.tiny_models import LLAMA, randomised

import onnxproof
from onnxproof.core.text import silent
from onnxproof.exporters.torch.stacks import Stack, find_stacks
from onnxproof.targets.hub import complete_for_transformers_js
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.replay import replay_cases

B, LIMIT, TINY = "batch_size", 3000, 1e-6
ALTERNATING = ["linear_attention", "full_attention"]


def granite(depth=2, head_dim=12):
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
    layers = {
        "num_hidden_layers": depth,
        "layer_types": (ALTERNATING * depth)[:depth],
        "max_position_embeddings": LIMIT,
    }
    dense = {"num_local_experts": 0, "shared_intermediate_size": 48, "position_embedding_type": "rope"}
    return randomised(
        tf.GraniteMoeHybridForCausalLM,
        tf.GraniteMoeHybridConfig(**LLAMA | layers | {"head_dim": head_dim}, **mamba, **dense),
    )


def mamba():
    return randomised(tf.MambaForCausalLM, tf.MambaConfig(vocab_size=99, hidden_size=16, num_hidden_layers=4))


def qwen():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    layers = {"num_hidden_layers": 2, "layer_types": ALTERNATING, "head_dim": 16}
    return randomised(tf.Qwen3_5ForCausalLM, tf.Qwen3_5TextConfig(**LLAMA | layers, **heads, linear_value_head_dim=8))


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid") / "onnx"
    return folder, onnxproof.export(granite(), folder, budget=TINY)


@pytest.fixture(scope="module")
def fused_mamba(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mamba") / "onnx"
    return folder, onnxproof.export(mamba(), folder, fuse=True, budget=0)


def test_states_have_the_names_of_transformers_js_and_only_their_batch_is_symbolic(hybrid):
    inputs, outputs = interface(hybrid[0] / "model.onnx")

    states = {"conv.0": [B, 96, 3], "ssm.0": [B, 4, 8, 16]}
    assert {name: inputs[f"past_{name}"] for name in states} == states
    assert {name: outputs[f"present_{name}"] for name in states} == states
    assert set(outputs) == {"logits", "present_conv.0", "present_ssm.0", "present.1.key", "present.1.value"}


def test_a_hybrid_is_decoded_with_padding_and_crosses_its_limit_on_a_made_up_cache(hybrid):
    agreed = {case.name for case in hybrid[1].cases if case.status == "agreed"}
    assert {"decode_padded_left", f"made_up_cache_across_{LIMIT}"} <= agreed


def test_alternating_layers_form_a_period():
    assert list(find_stacks(granite(depth=7))) == [Stack("model.layers", length=7, head=1, period=2, traced=5)]


@pytest.mark.slow
def test_a_hybrids_layers_are_repeated(tmp_path):
    report = onnxproof.export(granite(depth=7), tmp_path, budget=0)

    assert report.export.repeated == ("model.layers: 5 of 7 layers traced",)
    assert operators(tmp_path / "model.onnx")["Scan"] == 4


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "granitemoehybrid", "layer_types": ALTERNATING},
        {"model_type": "nemotron_h", "layers_block_type": ALTERNATING},
        {"model_type": "nemotron_h", "hybrid_override_pattern": "M*"},
    ],
)
def test_the_hub_layout_spells_layer_types_as_transformers_js_does(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))

    complete_for_transformers_js(tmp_path)

    written = json.loads((tmp_path / "config.json").read_text())
    assert written.get("layer_types", written.get("layers_block_type")) == ["mamba", "attention"]
    assert tf.AutoConfig.for_model(**written, num_hidden_layers=2).layer_types == ALTERNATING


def test_a_fault_in_the_state_fails_in_a_later_step_and_again_in_a_replay(hybrid, tmp_path):
    faulty = tmp_path / "model.onnx"
    faulty.write_bytes((hybrid[0] / "model.onnx").read_bytes())
    planted.scan_restarts_for_several_tokens.plant(faulty)

    report = onnxproof.verify(granite(), faulty, budget=0, diagnose=False, save_cases=tmp_path / "cases")

    assert report.verdict == "fail"
    assert all(name.startswith("decode") for name in report.findings[0].cases)
    verdicts = [replay_cases(tmp_path / "cases", str(x), CheckOptions(), silent).verdict for x in (faulty, hybrid[0])]
    assert verdicts == ["fail", "pass"]


def test_fused_layers_use_the_runtimes_operators_and_are_repeated_and_counted(fused_mamba):
    folder, report = fused_mamba

    found = operators(folder / "model.onnx")
    assert (found["CausalConvWithState"], found["LinearAttention"], found["Scan"]) == (4, 4, 0)
    assert report.export.fusion.state_operators == 8
    assert report.export.repeated == ("backbone.layers: 3 of 4 layers traced",)


@pytest.mark.parametrize(("export", "model"), [("hybrid", granite), ("fused_mamba", mamba)])
def test_a_client_may_keep_past_and_present_states_in_one_buffer(export, model, request):
    session = onnxruntime.InferenceSession(request.getfixturevalue(export)[0] / "model.onnx")
    tokens = np.random.default_rng(0).integers(3, 99, (2, 12))
    ports = {port.name: [size if isinstance(size, int) else 0 for size in port.shape] for port in session.get_inputs()}
    cache = {name: np.zeros((2, *shape[1:]), np.float32) for name, shape in ports.items() if name.startswith("past")}
    names = [port.name for port in session.get_outputs()]

    for start, end in ((0, 6), (6, 7), (7, 8), (8, 12)):
        given = {"input_ids": tokens[:, start:end].copy(), "attention_mask": np.ones((2, end), np.int64)}
        given["position_ids"] = np.tile(np.arange(start, end), (2, 1))
        binding = session.io_binding()
        for name in ports:
            binding.bind_cpu_input(name, (given | cache)[name])
        for name in names:
            if (shared := cache.get(name.replace("present_", "past_"))) is None:
                binding.bind_output(name)
            else:
                binding.bind_output(name, "cpu", 0, np.float32, shared.shape, shared.ctypes.data)
        session.run_with_iobinding(binding)
        results = dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
        cache |= {x.replace("present", "past_key_values"): results[x] for x in names if x.startswith("present.")}

    whole = model()(torch.from_numpy(tokens), use_cache=False).logits.detach()
    np.testing.assert_allclose(results["logits"], whole[:, 8:], atol=2e-4)


@pytest.mark.slow
def test_the_delta_rule_is_fused_beside_attention_and_takes_no_positions(tmp_path):
    report = onnxproof.export(qwen(), tmp_path, fuse=True, budget=0)

    assert (report.export.fusion.fused_attention, report.export.fusion.state_operators) == (1, 2)
    inputs = interface(tmp_path / "model.onnx")[0]
    assert inputs["past_recurrent.0"] == [B, 4, 8, 8]
    assert "position_ids" not in inputs


@pytest.mark.slow
def test_a_fused_hybrid_that_limits_its_time_steps_stays_fused(tmp_path):
    model = granite(head_dim=16)
    model.model.layers[0].mamba.time_step_limit = (1.0, inf)

    assert onnxproof.export(model, tmp_path, fuse=True, budget=0).export.fusion.fused_attention == 1


def test_a_cache_of_another_kind_is_left_out_with_a_note_unless_it_is_asked_for(tmp_path):
    class OwnCache(tf.DynamicCache):
        pass

    class Model(tf.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, cache=None, use_cache=None, **more):
            cache = OwnCache() if use_cache and cache is None else cache
            return super().forward(input_ids, attention_mask, cache=cache, use_cache=use_cache, **more)

    model = randomised(Model, tf.LlamaConfig(**LLAMA | {"num_hidden_layers": 1}))
    with pytest.raises(onnxproof.OnnxproofError, match=r"OwnCache.*--task text-generation$"):
        onnxproof.export(model, tmp_path, task="text-generation-with-past", budget=0)

    report = onnxproof.export(model, tmp_path, budget=0)

    assert list(interface(tmp_path / "model.onnx")[1]) == ["logits"]
    assert any("no cache" in note and "OwnCache" in note for note in report.notes)
