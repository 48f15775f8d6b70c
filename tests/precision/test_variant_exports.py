import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from faults.catalogue import SUBJECTS
from faults.graph import Graph
from replay.replaying import replay
from support.tiny_models import tiny_model

import onnxproof
from onnxproof.core.graph_walk import all_nodes
from onnxproof.views.html_report import html_text
from onnxproof.views.markdown import markdown_text

SAMPLES = [{"input_ids": np.random.default_rng(0).integers(5, 99, (8, 24))}]


@pytest.fixture(scope="module")
def model():
    return tiny_model("question-answering")


@pytest.fixture(scope="module")
def report(model, tmp_path_factory):
    variants = {"dtype": "fp16", "quantize": "int8", "optimize": ["O2", "O3"]}
    folder = tmp_path_factory.mktemp("variants") / "hub"
    return onnxproof.export(
        model, folder, layout="hub", inputs=SAMPLES, budget=0, save_cases=folder.with_name("cases"), **variants
    )


def graph_of(report, suffix):
    return Path(report.folder, "onnx", f"model{suffix}.onnx")


def operators(path):
    return {node.op_type for node in all_nodes(onnx.load(path, load_external_data=False).graph)}


def test_each_variant_has_its_rule_file_size_and_latency(model, report):
    assert [(each.name, each.verdict, each.precision, each.files) for each in report.variants] == [
        ("fp32", "pass", "fp32", ("onnx/model.onnx",)),
        ("fp16", "pass", "fp16", ("onnx/model_fp16.onnx",)),
        ("int8", "pass", "int8", ("onnx/model_quantized.onnx",)),
        ("O2", "pass", "fp32", ("onnx/model_O2.onnx",)),
        ("O3", "pass", "approximate", ("onnx/model_O3.onnx",)),
    ]
    for each in report.variants:
        assert each.bytes == Path(report.folder, each.files[0]).stat().st_size
        assert each.timing.quartiles_ms[0] <= each.latency_ms <= each.timing.quartiles_ms[1]
        assert each.timing.shapes == {"input_ids": (1, min(128, model.config.max_position_embeddings))}
        assert each.files[0] in {record.path for record in report.files}
    assert "cpu_features" in report.environment


def test_each_variant_replays_under_its_own_rule(report):
    replayed = replay(Path(report.folder).with_name("cases"))
    assert {each.name: (each.verdict, each.precision, each.rule) for each in replayed.checks} == {
        each.name: ("pass", each.precision, each.rule) for each in report.checks
    }
    assert next(each for each in replayed.checks if each.name == "int8").agreement == report.checks[2].agreement


def test_a_named_graph_is_replayed_on_the_cases_of_its_variant(report):
    replayed = replay(Path(report.folder).with_name("cases"), graph_of(report, "_fp16"))
    assert (replayed.verdict, replayed.precision, len(replayed.checks)) == ("pass", "fp16", 1)
    assert sum(each.what.startswith("the cases in") for each in replayed.untested) == 4


def test_a_float32_graph_does_not_stand_in_for_a_variant(report, tmp_path):
    cases, folder = Path(report.folder).with_name("cases") / "fp16", shutil.copytree(report.folder, tmp_path / "copy")
    (note,) = (each for each in replay(cases, folder).notes if "Replayed" in each)
    assert note.endswith("model_fp16.onnx, under the rule for fp16.")
    (folder / "onnx" / "model_fp16.onnx").unlink()
    with pytest.raises(onnxproof.OnnxproofError, match=r"lacks model_fp16\.onnx"):
        replay(cases, folder)


def test_a_lost_variants_cases_are_no_pass(report, tmp_path):
    cases = shutil.copytree(Path(report.folder).with_name("cases"), tmp_path / "cases")
    shutil.rmtree(cases / "int8")
    with pytest.raises(onnxproof.OnnxproofError, match="int8 is missing"):
        replay(cases, report.folder)


def test_only_o3_approximates_gelu(report):
    assert "FastGelu" in operators(graph_of(report, "_O3")) - operators(graph_of(report, "_O2"))


@pytest.mark.parametrize("render", [html_text, markdown_text])
def test_the_views_show_the_variants(report, render):
    assert all(
        text in render(report) for text in ("fp16 noise", "agreement", "On the real samples", "start_logits", " ms")
    )


def test_a_quantised_graph_without_real_samples_is_inconclusive(model, report):
    result = onnxproof.verify(model, graph_of(report, "_quantized"), budget=0)
    assert (result.verdict, result.precision) == ("inconclusive", "int8")
    assert "--inputs" in result.reason
    assert "stored as int8" in result.notes[0]


def test_precision_fp32_takes_the_leniency_away(model, report):
    result = onnxproof.verify(model, graph_of(report, "_fp16"), precision="fp32", budget=0, diagnose=False)
    assert result.findings[0].kind == "tolerance"


def test_an_onnx_original_gives_leniency_only_to_what_is_stored_more_coarsely(report):
    half = graph_of(report, "_fp16")
    against_float32, against_itself = (onnxproof.verify(x, half, budget=0) for x in (graph_of(report, ""), half))
    assert (against_float32.verdict, against_float32.precision) == ("pass", "fp16")
    assert (against_itself.verdict, against_itself.precision) == ("pass", "fp32")


def test_half_outputs_pass_and_a_value_near_the_end_of_float16_is_a_warning(model, report, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    graph = Graph(graph_of(report, ""))
    code = "large = Mul(right, factor)\nwrong = Div(large, factor)"
    graph.change_result("bert.encoder.layer.1.intermediate.dense/MatMul", code, factor=2.0**13)
    onnx.save(convert_float_to_float16(graph.model), tmp_path / "model.onnx")

    result = onnxproof.verify(model, tmp_path, budget=0)

    assert (result.verdict, result.precision) == ("pass", "fp16")
    assert any("may overflow" in note and "intermediate.dense/Mul" in note for note in result.notes)


@pytest.mark.parametrize(
    ("fault", "kind", "words", "module"),
    [
        ("fp16_graph_overflows_where_the_cpu_hides_it", "not_finite", "overflows float16", "intermediate.dense"),
        ("fp16_graph_has_a_wrong_scale", "tolerance", "rounding explains", "output.dense"),
        ("int8_graph_has_a_wrong_scale", "tolerance", "where --m", "output.dense"),
    ],
)
def test_the_looser_rules_catch_locate_and_replay_faults(model, report, tmp_path, fault, kind, words, module):
    path = tmp_path / "model.onnx"
    path.write_bytes(graph_of(report, "").read_bytes())
    SUBJECTS[fault].plant(path)
    result = onnxproof.verify(model, path, inputs=SAMPLES, budget=0, save_cases=tmp_path / "cases")
    assert (result.findings[0].kind, result.findings[0].module) == (kind, f"bert.encoder.layer.1.{module}")
    assert words in result.reason
    again = replay(tmp_path / "cases")
    assert (again.findings[0].kind, again.precision) == (kind, result.precision)
    assert replay(tmp_path / "cases", graph_of(report, "_quantized" if "int8" in fault else "_fp16")).verdict == "pass"


def test_nothing_is_published_when_a_variant_misses_its_limits(qa_checkpoint, tmp_path):
    with pytest.raises(onnxproof.AtolError, match="float32 graph passes, and q4 does not") as raised:
        onnxproof.export(qa_checkpoint, tmp_path / "out", quantize="q4", max_kl=0, budget=0, search=False)
    report = raised.value.report
    assert not (tmp_path / "out").exists()
    assert "Leave out --no-search" in report.reason
    assert [each.verdict for each in report.variants] == ["pass", "fail"]
    assert any("built-in samples" in note for note in report.notes)
    assert "MatMulNBits" in operators(tmp_path / "out.failed" / "model.onnx")
    assert report.checks[1].findings[0].module
    assert (
        replay(tmp_path / "out.failed" / "failing_cases").reason
        == report.checks[1].findings[0].message.partition(" So does")[0]
    )


@pytest.mark.slow
def test_every_graph_of_an_encoder_decoder_is_converted_with_its_data_file(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_ONNX_EXTERNAL_DATA", "1")
    report = onnxproof.export(tiny_model("text2text-generation"), tmp_path, optimize="O1", dtype="fp16", budget=0)
    float32, variant = report.variants
    assert (float32.files, variant.verdict, len(variant.files)) == ((), "pass", 8)
    merged, first = (tmp_path / f"decoder_model{part}.onnx_data" for part in ("_merged", ""))
    assert merged.stat().st_size < 1.2 * first.stat().st_size, "the branches must share their weights"
    for path in tmp_path.glob("*.onnx"):
        weights = onnx.load(path).graph.initializer
        assert max(weights, key=lambda each: len(each.raw_data)).data_type == onnx.TensorProto.FLOAT16
