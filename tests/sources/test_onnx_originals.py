"""An ONNX file as the original."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.onnx_graphs import POSITIONS, VOCABULARY, matrices, save_decoder, save_encoder, save_graph, save_optimised

import onnxproof
from onnxproof.core.errors import GraphError, OnnxproofError
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.reference_evaluator import ReferenceSession
from onnxproof.sources.onnx.original import OnnxOriginal
from onnxproof.sources.onnx.perturbation import open_perturbed


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder") / "a.onnx")


def described(path, shapes=None):
    return OnnxOriginal(onnxproof.detect(path), {}, shapes or {}).describe()


def test_roles_and_limits_come_from_use(encoder):
    signature = described(encoder).signature
    tokens, mask = signature.inputs
    assert (tokens.role, tokens.vocabulary.size, mask.role) == ("tokens", VOCABULARY, "mask")
    assert tokens.shape == mask.shape
    assert signature.axes[tokens.shape[1]].maximum == POSITIONS
    assert signature.outputs[0].mask == "b"


def test_an_optimised_copy_passes_without_torch(encoder, tmp_path):
    fused = save_optimised(encoder, tmp_path / "b.onnx")
    assert any(node.domain == "com.microsoft" for node in onnx.load(fused).graph.node)
    script = (
        "import sys, onnxproof; report = onnxproof.verify(*sys.argv[1:]); "
        "print(report.verdict, 'padded_right' in {case.name for case in report.cases})"
    )
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    done = subprocess.run(
        [sys.executable, "-c", script, encoder, fused],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    assert done.stdout.split() == ["pass", "True"], done.stderr


def test_noise_is_measured_behind_a_runtimes_own_operators(encoder, tmp_path):
    report = onnxproof.verify(save_optimised(encoder, tmp_path / "fused.onnx"), encoder, budget=0)
    assert report.verdict == "pass"
    assert min(each.noise for case in report.cases for each in case.measurements) > np.finfo(np.float32).eps


def _through_float16(weights):
    return {name: value.astype(np.float16).astype(np.float32) for name, value in weights.items()}


@pytest.mark.parametrize(
    "fault",
    [{"tanh": True}, {"epsilon": "1e-5"}, {"change_weights": _through_float16}],
    ids=["tanh", "epsilon", "float16"],
)
def test_subtle_faults_fail(encoder, tmp_path, fault):
    report = onnxproof.verify(encoder, save_encoder(tmp_path / "b.onnx", **fault), budget=0)
    assert (report.verdict, report.findings[0].kind) == ("fail", "tolerance")


def test_external_data_behind_the_links_of_the_hubs_cache(encoder, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "commit"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    onnx.save(onnx.load(encoder), blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, digest in (("model.onnx", "1a"), ("model.onnx_data", "2b")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / digest))
    feeds = {"a": np.array([[1, 2, 3]]), "b": np.ones((1, 3), np.int64)}
    (moved,) = open_perturbed(snapshot / "model.onnx").run(["y"], feeds)
    (plain,) = ReferenceSession(snapshot / "model.onnx").run(["y"], feeds)
    np.testing.assert_allclose(moved, plain, atol=1e-5)


def test_every_type_and_rank(tmp_path):
    text = """
    mixed (float16[n, 4] h, double[n, 4] d, bool[n, 1] flag, uint8[?] bytes, float scale, int32 count, float[3] p)
        => (float16[n, 4] half, double[n, 4] wide, int32[?] whole, float[3] logs, bool positive) {
        half = Tanh(h)
        negated = Neg(d)
        wide = Where(flag, d, negated)
        numbers = Cast<to = 6>(bytes)
        whole = Add(numbers, count)
        raw = Log(p)
        logs = Mul(raw, scale)
        positive = Greater(scale, zero)
    }"""
    path = save_graph(tmp_path / "a.onnx", text, {"zero": 0.0})
    inputs = {spec.name: spec for spec in described(path).signature.inputs}
    assert (inputs["bytes"].high, inputs["p"].low > 0, inputs["scale"].low < 0) == (255, True, True)
    wrong = save_graph(tmp_path / "b.onnx", text.replace("d, negated", "negated, d"), {"zero": 0.0})
    assert [finding.output for finding in onnxproof.verify(path, wrong, budget=0).findings] == ["wide"]


def test_unnamed_axes_that_must_be_equal_become_one(tmp_path):
    text = "product (float[?, ?] a, float[?, ?] b) => (float[?, ?] y) { y = MatMul(a, b) }"
    signature = described(save_graph(tmp_path / "a.onnx", text)).signature
    left, right = (spec.shape for spec in signature.inputs)
    assert left[1] == right[0]
    assert len(signature.dynamic_axes) == 3


def test_image_sizes_are_found_by_trying(tmp_path):
    text = """
    image (float[n, c, h, w] x) => (float[n, ?, ?, ?] y) {
        features = Conv(x, kernel)
        y = SpaceToDepth<blocksize = 4>(features)
    }"""
    axes = described(save_graph(tmp_path / "a.onnx", text, matrices(kernel=(2, 5, 1, 1)))).signature.axes
    assert (axes["c"].size, axes["c"].dynamic) == (5, False)
    assert [(axes[name].multiple, axes[name].minimum) for name in "hw"] == [(4, 4), (4, 4)]


def test_sizes_that_cannot_be_guessed_are_asked_for(tmp_path):
    text = "odd (float[n, m] x) => (float[n, 7, 11] y) { y = Reshape(x, shape) }"
    path = save_graph(tmp_path / "a.onnx", text, {"shape": [0, 7, 11]})
    with pytest.raises(OnnxproofError, match=r"--input-shapes 'x:\[N,N\]'"):
        described(path)
    assert onnxproof.verify(path, path, input_shapes={"x": (2, 77)}, budget=0).verdict == "pass"


def test_a_decoder_is_stepped_on_its_cache(tmp_path):
    right = save_decoder(tmp_path / "a.onnx")
    report = onnxproof.verify(right, save_decoder(tmp_path / "b.onnx", "Identity(new)"), budget=0, diagnose=False)
    assert {case.name for case in report.cases if case.status != "agreed"} == {"decode_from_one_token", "decode_batch"}
    assert report.findings[0].step == 1


def test_an_encoder_decoder_folder(tmp_path):
    weights = matrices(words=(20, 8), head=(8, 20))
    encoder = (
        "e (int64[n, s] input_ids) => (float[n, s, 8] last_hidden_state) { last_hidden_state = Gather(w, input_ids) }"
    )
    decoder = """
    d (int64[n, s] input_ids, float[n, e, 8] encoder_hidden_states) => (float[n, s, 20] logits) {
        summary = ReduceMean<axes = [1]>(encoder_hidden_states)
        own = Gather(words, input_ids)
        both = Add(own, summary)
        logits = MatMul(both, head)
    }"""
    save_graph(tmp_path / "encoder_model.onnx", encoder, matrices(w=(30, 8)))
    save_graph(tmp_path / "decoder_model.onnx", decoder, weights)
    (tmp_path / "config.json").write_text(json.dumps({"decoder_start_token_id": 3}))
    signature = described(tmp_path).signature
    assert [(spec.vocabulary.size, spec.vocabulary.prefix) for spec in signature.inputs] == [(30, ()), (20, (3,))]
    assert len(signature.dynamic_axes) == 3
    assert onnxproof.verify(tmp_path, tmp_path, budget=0).verdict == "pass"


@pytest.mark.parametrize("damage", ["cut short", "unknown operator"])
def test_an_invalid_original_is_no_verdict(encoder, tmp_path, damage):
    path = tmp_path / "a.onnx"
    if damage == "cut short":
        path.write_bytes(encoder.read_bytes()[:5000])
    else:
        save_graph(path, "g (float[2] x) => (float[2] y) { y = Nonsense(x) }")
    with pytest.raises(OnnxproofError, match=r"original.*a\.onnx") as raised:
        onnxproof.verify(path, path)
    assert not isinstance(raised.value, GraphError)


def test_onnx_cannot_be_exported_again(encoder, tmp_path):
    with pytest.raises(OnnxproofError, match="is ONNX already"):
        onnxproof.export(encoder, tmp_path / "out")


@pytest.mark.parametrize("shape", ["100000, 100000", "batch, 100000, 100000"])
def test_huge_inputs_are_refused_before_they_are_made(tmp_path, shape):
    path = save_graph(tmp_path / "a.onnx", f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Relu(x) }}")
    with pytest.raises(OnnxproofError, match=r"^One case is too large to run \(x \[.*1 GiB of inputs"):
        onnxproof.verify(path, path)


def test_a_huge_shape_flag_is_not_passed_over_for_a_smaller_guess(tmp_path):
    path = save_graph(tmp_path / "a.onnx", "g (float[batch, length] x) => (float[batch, length] y) { y = Relu(x) }")
    with pytest.raises(OnnxproofError, match=r"too large to run .* Lower any shape flags"):
        OnnxOriginal(onnxproof.detect(path), {"sequence_length": 10**10}, {}).describe()


def test_a_graph_of_very_many_weights_loads_and_runs(tmp_path):
    count = 10_001
    steps = " ".join(f"value{index + 1} = Add(value{index}, weight{index})" for index in range(count))
    text = f"g (float[2] value0) => (float[2] value{count}) {{ {steps} }}"
    path = save_graph(tmp_path / "a.onnx", text, {f"weight{index}": [1.0, 2.0] for index in range(count)})
    (result,) = OnnxRuntimeSession(path).run([f"value{count}"], {"value0": np.zeros(2, np.float32)})
    assert result.tolist() == [count, 2 * count]
    assert list(tmp_path.iterdir()) == [path]
