"""Decoders that give the logits of the last token alone: always, or when a client asks for no more."""

import onnx
import pytest
from replay.replaying import replay
from runtimes.foreign_graphs import fused_llama, write_fused
from support.graph_edits import edited, nodes, rename_results

import onnxproof

REST = "the logits of a call's tokens but the last"
LAST = "first = Constant <value_ints = [-1]> ()"
ASKED = "count = Unsqueeze(num_logits_to_keep, zero)\nfirst = Neg(count)"
LAST_BUT_ONE = "first = Constant <value_ints = [-2]> ()\nend = Constant <value_ints = [-1]> ()"
# Right for a single token and for all of them, so that only a prompt's last logits are wrong.
ASKED_FROM_THE_START = "first = Identity(zero)\nend = Unsqueeze(num_logits_to_keep, zero)"


@pytest.fixture(scope="module")
def llama():
    return fused_llama()


def keeping(model, path, text, length=1, default=False):
    """A graph that gives its logits from the column `first` to `end`, and declares their length."""
    with edited(write_fused(model, path)) as graph:
        rename_results(graph.graph, {"logits": "every"})
        text += "" if "end =" in text else "\nend = Constant <value_ints = [9999]> ()"
        graph.graph.node.extend(
            nodes(f"zero = Constant <value_ints = [0]> ()\n{text}\nlogits = Slice(every, first, end, axes)")
        )
        declared = onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", length, 99])
        graph.graph.output[0].CopyFrom(declared)
        if "num_logits_to_keep" in text:
            count = onnx.helper.make_tensor("num_logits_to_keep", onnx.TensorProto.INT64, [], [1])
            graph.graph.input.append(onnx.helper.make_tensor_value_info(count.name, count.data_type, []))
            graph.graph.initializer.extend([count] * default)
    return path


def verify(model, path, **options):
    return onnxproof.verify(model, path, **{"budget": 0, "diagnose": False} | options)


def test_a_graph_with_the_last_logits_alone_passes_with_the_rest_listed(llama, tmp_path):
    path = keeping(llama, tmp_path / "model.onnx", LAST)
    report = verify(llama, path, save_cases=tmp_path / "cases")

    assert report.verdict == "pass", report.reason
    untested = {each.what for each in report.untested}
    assert REST in untested
    assert "several tokens at once on a filled cache" not in untested
    assert replay(tmp_path / "cases").verdict == "pass"


@pytest.mark.slow
def test_such_a_graph_can_be_the_original_of_saved_cases(llama, tmp_path):
    path = keeping(llama, tmp_path / "model.onnx", LAST)

    assert verify(path, path, save_cases=tmp_path / "own").verdict == "pass"
    assert replay(tmp_path / "own").verdict == "pass"


@pytest.mark.parametrize(("length", "default"), [("kept", False), (1, True)])
def test_a_graph_that_is_asked_gives_all_logits_and_the_last(llama, tmp_path, length, default):
    report = verify(llama, keeping(llama, tmp_path / "model.onnx", ASKED, length, default))

    assert report.verdict == "pass", report.reason
    assert REST not in {each.what for each in report.untested}


@pytest.mark.parametrize(
    ("text", "length", "kind"),
    [
        (LAST, "length", "shape"),
        (f"{LAST}\nunused = Identity(num_logits_to_keep)", 1, "shape"),
        (LAST_BUT_ONE, 1, "tolerance"),
        (ASKED_FROM_THE_START, "kept", "tolerance"),
    ],
    ids=["undeclared", "asked for all", "the last but one", "the first"],
)
def test_too_few_logits_or_those_of_another_token_fail(llama, tmp_path, text, length, kind):
    report = verify(llama, keeping(llama, tmp_path / "model.onnx", text, length))

    assert report.verdict == "fail"
    assert kind in {finding.kind for finding in report.findings}


@pytest.mark.slow
def test_saved_cases_with_left_padding_are_left_out_where_the_graph_attends_to_it(llama, tmp_path):
    onnxproof.export(llama, tmp_path / "plain", budget=0, save_cases=tmp_path / "cases")
    report = replay(tmp_path / "cases", write_fused(llama, tmp_path / "model.onnx"))

    assert report.verdict == "pass", report.reason
    assert any("decode_padded_left" in each.what for each in report.untested)
    assert not any("padded_left" in case.name for case in report.cases)
