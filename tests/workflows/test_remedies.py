"""Which recipe follows an attempt that went wrong."""

from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from onnxproof.core.report import ExportRecord, Finding
from onnxproof.core.signature import Axis, Decoding, Signature
from onnxproof.exporters.exporter import Build
from onnxproof.exporters.faults import Pin, SourceLine, TraceError
from onnxproof.exporters.recipe import Recipe
from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.verifier.checked import Checked
from onnxproof.verifier.verdict import decide
from onnxproof.workflows.attempt import Attempt
from onnxproof.workflows.remedies import next_remedy, refuse_if_unrolled

SIGNATURE = Signature(None, (), (), {"height": Axis("side", 9, native=32), "length": Axis("length", 5)})
ASKED = Recipe(SIGNATURE, graph_cache=True)


def next_recipe(attempt):
    return (next_remedy(attempt) or (None, None))[1]


def attempt(finding, recipe=ASKED, repeated=(), cached=False, pins=None):
    build = Build(ExportRecord(route="any", opset=18, repeated=repeated), pins=pins or {}, from_graph_cache=cached)
    checked = Checked(decide([finding] if finding else [], ()), Bundle(Path(), ()))
    return Attempt(ASKED, recipe, build, checked)


def frozen(axis):
    return Finding(kind="frozen_axis", message="It is fixed.", axis=axis)


def test_remedies_go_from_the_cheapest_and_end():
    anew = next_recipe(attempt(frozen("height"), repeated=("layers",), cached=True))
    assert anew == replace(ASKED, graph_cache=False)
    full = next_recipe(attempt(frozen("height"), anew, repeated=("layers",)))
    assert (full.full_trace, full.signature) == (True, SIGNATURE)
    fixed = next_recipe(attempt(frozen("height"), full))
    assert (fixed.signature.axes["height"].size, list(fixed.signature.dynamic_axes)) == (32, ["length"])
    assert not fixed.full_trace
    assert next_recipe(attempt(frozen("length"), fixed)) is None


def test_a_pass_and_a_fault_at_every_size_get_no_remedy():
    assert next_recipe(attempt(None, repeated=("layers",), cached=True)) is None
    assert next_recipe(attempt(Finding(kind="tolerance", message="It differs."))) is None


def test_a_tracing_error_is_retried_at_the_native_image_size():
    recipe = next_recipe(Attempt(ASKED, ASKED, error=TraceError("It branches.")))
    assert recipe.signature.axes["height"].size == 32
    assert recipe.notes[0].endswith("It branches.")


@pytest.mark.parametrize(("state", "is_dropped"), [("past_ssm.0", True), ("past_key_values.0.key", False)])
def test_a_failed_graph_loses_its_cache_only_if_that_has_states(state, is_dropped, tmp_path):
    port = onnx.helper.make_tensor_value_info(state, onnx.TensorProto.FLOAT, ["batch_size", 2, 2, 2])
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "graph", [port], [port])), tmp_path / "model.onnx")
    asked = Recipe(Signature(None, (), (), decoding=Decoding("input_ids", cached=True, has_encoder=False)))
    failed = attempt(Finding(kind="tolerance", message="It differs."))
    checked = replace(failed.checked, bundle=Bundle(tmp_path, (GraphSet.of(tmp_path / "model.onnx"),)))

    recipe = next_recipe(Attempt(asked, asked, failed.build, checked))

    assert (recipe and recipe.signature.decoding.cached) is (False if is_dropped else None)
    assert next_recipe(Attempt(replace(asked, fuse=True), asked, failed.build, checked)) is None


def test_only_the_axis_of_a_loop_turns_a_failure_into_a_refusal():
    pins = {"length": Pin("loop", SourceLine("model.py", 3, "for step in range(length):"))}
    refuse_if_unrolled(attempt(frozen("height"), pins=pins), "model", "")
    with pytest.raises(TraceError, match="loops in Python over length"):
        refuse_if_unrolled(attempt(frozen("length"), pins=pins), "model", "")
