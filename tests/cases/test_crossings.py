"""What the plan does with lengths that its budget cannot pay for, at the sizes of real models."""

from dataclasses import replace

import numpy as np
import pytest
import transformers as tf
from support.tiny_models import WAV2VEC2

from onnxproof.cases.build import build_case
from onnxproof.cases.plan import Plan, default_budget
from onnxproof.core.signature import Axis, Decoding, Input, Landmark, Output, Signature, Vocabulary
from onnxproof.sources.hf.inputs import audio_interfaces
from onnxproof.sources.hf.processors import Processors

SHAPE = ("batch_size", "sequence_length")
LANDMARKS = (Landmark(4096, "window", "w"), Landmark(8192, "rotary", "r"), Landmark(32_768, "rotary", "m"))


def language_model(weights, cached=True, **more):
    fields = {"pair_work": 5e5, "pair_bytes": 128, "cache_bytes": 60_000, "first_layers_share": 1 / 32}
    length = Axis("length", 16, **{"landmarks": LANDMARKS} | fields | more)
    inputs = (
        Input("input_ids", "int64", "tokens", SHAPE, vocabulary=Vocabulary(1000)),
        Input("attention_mask", "int64", "mask", SHAPE),
    )
    axes, decoding = {"batch_size": Axis("batch", 2), "sequence_length": length}, Decoding("input_ids", cached, False)
    return Signature("text-generation", inputs, (Output("logits"),), axes, decoding, 64 * weights, 16 * weights)


def planned(signature):
    plan = Plan(signature, default_budget(signature))
    return plan, {probe.name: probe for probe in (*plan.essential(), *plan.optional())}


@pytest.mark.parametrize("weights", [1e8, 3e9, 7e10])
def test_a_cached_decoder_of_any_size_crosses_every_landmark_whole(weights):
    plan, probes = planned(language_model(weights))
    assert {f"made_up_cache_across_{each.size}" for each in LANDMARKS} <= set(probes)
    assert {each.what for each in plan.untested} == {"every small size", "every token id"}


def test_a_cache_that_is_too_large_is_made_up_for_the_first_layers():
    plan, probes = planned(language_model(3e9, cache_bytes=230_000))
    assert "made_up_cache_across_8192" in probes
    assert [long.name for _, long in plan.first_layers] == ["first_layers(made_up_cache_across_32768)"]


def test_without_a_cache_the_first_layers_cross_what_fits_in_memory():
    plan, _ = planned(language_model(3e9, cached=False))
    assert [long.sizes["sequence_length"] for _, long in plan.first_layers] == [4096 + 512]
    assert {each.what for each in plan.untested if "4 GiB" in each.why} == {
        "sequence_length=8193",
        "sequence_length=32769",
    }


def test_a_length_that_the_graph_compares_with_is_crossed_by_the_cache_and_by_a_prompt():
    plan, _ = planned(language_model(1.35e8, landmarks=(Landmark(131_072, "rotary", "m"),)))
    names = {probe.name for probe in plan.suspects({1500}, ())}
    assert names >= {"made_up_cache_across_1500", "sequence_length=1500", "sequence_length=1502"}


def test_many_small_numbers_do_not_crowd_out_a_window():
    plan, _ = planned(language_model(1.35e8, landmarks=(Landmark(131_072, "rotary", "m"),)))
    assert "made_up_cache_across_1024" in {probe.name for probe in plan.suspects({*range(3, 40), 1024}, ())}


def test_made_up_rows_copy_no_padding_and_the_steps_skip_them():
    signature = language_model(1e9, landmarks=(Landmark(2000, "window", "w"),))
    case = build_case(signature, planned(signature)[1]["made_up_cache_beyond_2000"], seed=0)
    prompt, *steps = case.spans("input_ids")
    mask, (rows, _) = case.inputs["attention_mask"], case.made_up_rows(of_values=False)

    assert (steps[0].start, steps[-1].stop) == (prompt.stop + len(rows), 4001)
    assert not mask[:, prompt].all()
    assert mask[:, prompt][:, rows].all()
    assert not np.intersect1d(rows[:500], rows[-500:]).size


def test_long_audio_is_shortened_where_a_short_stride_makes_many_frames():
    def longest(strides):
        config = tf.Wav2Vec2Config(**WAV2VEC2 | {"conv_stride": strides})
        interface = next(audio_interfaces(config, Processors(None, False), {}, "input_values", "samples"))
        signature = replace(Signature(None, interface.inputs, (), interface.axes), work=1.0)
        sizes = [signature.usual_sizes | dict(probe.sizes) for probe in planned(signature)[1].values()]
        assert max(each["batch_size"] for each in sizes) < 10
        return max(each["samples"] for each in sizes)

    assert longest((5, 8, 8)) == 400_003
    assert 40_000 < longest((5, 2, 2)) < 20 * 3000
