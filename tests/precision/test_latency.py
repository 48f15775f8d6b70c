"""The size at which graphs are timed, and the note on a slower variant. No test here reads the clock."""

import pytest

from onnxproof.core.report import Check, Timing
from onnxproof.core.signature import Axis, Decoding, Input, Signature, Vocabulary
from onnxproof.verifier.latency import realistic_probe, remarks_on_speed
from onnxproof.views.facts import timing_lines


def signature(role, decoding=None, **axes):
    vocabulary = Vocabulary(99) if role == "tokens" else None
    inputs = tuple(Input(name, "int64", role, ("batch", name), vocabulary=vocabulary) for name in axes)
    return Signature(None, inputs, (), {"batch": Axis("batch", 2), **axes}, decoding)


TEXT = Axis("length", 16)


@pytest.mark.parametrize(
    ("model", "sizes", "steps"),
    [
        (signature("tokens", x=TEXT), {"x": 128}, 0),
        (signature("tokens", x=Axis("length", 16, maximum=77)), {"x": 77}, 0),
        (signature("tokens", x=Axis("length", 16, dynamic=False)), {"x": 16}, 0),
        (signature("tokens", x=Axis("length", 384)), {"x": 384}, 0),
        (signature("tokens", Decoding("x", cached=True, has_encoder=False), x=TEXT), {"x": 144}, 16),
        (signature("tokens", Decoding("x", cached=False, has_encoder=False), x=TEXT), {"x": 144}, 0),
        (signature("tokens", Decoding("x", True, False), x=Axis("length", 8, maximum=8)), {"x": 8}, 7),
        (signature("tokens", Decoding("y", cached=True, has_encoder=True), x=TEXT, y=TEXT), {"x": 128, "y": 17}, 16),
        (signature("waveform", x=Axis("length", 16_000)), {"x": 80_000}, 0),
        (signature("pixels", x=Axis("side", 64, native=224)), {"x": 224}, 0),
    ],
)
def test_the_timed_size_is_realistic_and_within_the_models_limits(model, sizes, steps):
    probe = realistic_probe(model)
    assert (probe.sizes, probe.steps) == ({"batch": 1, **sizes}, (1,) * steps)


def test_a_model_of_plain_arrays_keeps_its_example():
    assert realistic_probe(signature("values", x=TEXT)) is None


def check(lower, upper, **fields):
    timing = Timing(shapes={"input_ids": (1, 144)}, steps=(128, *[1] * 16), quartiles_ms=(lower, upper))
    return Check(verdict="pass", reason="", latency_ms=(lower + upper) / 2, timing=timing, **fields)


@pytest.mark.parametrize(
    ("float32", "variant", "is_slower"),
    [
        ((20, 22), (30, 34), True),
        ((20, 22), (23, 24), False),
        ((20, 22), (21, 60), False),
        ((20, 40), (35, 36), False),
        ((20, 22), (8, 9), False),
        ((0.1, 0.1), (0.5, 0.5), False),
    ],
)
def test_only_a_variant_that_is_slower_beyond_noise_gets_a_note(float32, variant, is_slower):
    notes = remarks_on_speed(check(*variant), check(*float32))
    assert ["32.0 ms against 21.0 ms" in note for note in notes] == [True] * is_slower


def test_the_size_is_stated_once_for_each_network():
    checks = [check(1, 2, network="t5"), check(1, 2, network="t5", variant="int8")]
    assert timing_lines(checks) == ["Latency of t5 is for input_ids [1, 144], as a prompt of 128 and 16 cached steps."]
