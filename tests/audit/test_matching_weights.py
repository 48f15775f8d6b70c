"""The audit's matching and comparing, without any process or case."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import HQQWeightOnlyQuantConfig
from support.graph_edits import edited
from support.graphs import run_graph
from support.onnx_graphs import matrices, save_graph
from support.quantisers import change_tensor, dynamic, in_blocks, static

from onnxproof.graphs.dequantising import float_form
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.weights import Constant, GraphWeight, Scaling
from onnxproof.sources.pytorch.weights import weights_of
from onnxproof.sources.weights import Weight
from onnxproof.verifier.audit.entries import audit, restore

FLOAT32 = np.dtype(np.float32)
OWN = {
    key: values.astype(np.float32)
    for key, values in matrices(q=(64, 48), k=(16, 48), v=(16, 48), square=(48, 48), experts=(4, 32, 48)).items()
}
OWN |= {f"{key}.bias": values[:, 0] + values[:, 1] for key, values in OWN.items() if values.ndim == 2}


def original(weights):
    return SimpleNamespace(weights=lambda: [Weight(key, values) for key, values in weights.items()])


def audited(values, name="unnamed", own=OWN, scaling=None):
    dtype = FLOAT32 if scaling else values.dtype
    weight = GraphWeight("model.onnx", name, (name,), Constant(values, values.shape), dtype, scaling)
    return audit(original(own), [weight])[0]


FORMS = {
    "transposed": (OWN["square"].T, ("square",)),
    "joined": (np.concatenate([OWN["q"], OWN["k"], OWN["v"]]).T, ("q", "k", "v")),
    "joined biases": (np.concatenate([OWN["q.bias"], OWN["k.bias"], OWN["v.bias"]]), ("q.bias", "k.bias", "v.bias")),
    "split": (OWN["q"][32:].T, ("q",)),
    "one expert": (OWN["experts"][2].T, ("experts",)),
    "experts transposed": (OWN["experts"].swapaxes(1, 2), ("experts",)),
    "float16": (OWN["q"].astype(np.float16), ("q",)),
}


@pytest.mark.parametrize(("values", "keys"), FORMS.values(), ids=FORMS)
def test_a_weight_is_found_by_its_content(values, keys):
    entry = audited(values)
    assert (entry.keys, entry.matched, entry.deviations) == (keys, values.size, ())


def test_a_constant_that_is_no_weight_is_not_matched():
    assert audited(np.random.default_rng(1).normal(0, 0.1, (64, 48)).astype(np.float32)).matched == 0
    assert audited(np.eye(48, dtype=np.float32), own={"zeros": np.zeros((48, 48), np.float32)}).matched == 0


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 15), st.integers(0, 47), st.sampled_from([1e-3, -1.0, 1e9, np.nan]), st.booleans())
def test_one_changed_value_is_named_by_the_checkpoints_key_and_row(row, column, change, transposed):
    joined = np.concatenate([OWN["q"], OWN["k"], OWN["v"]])
    joined[64 + row, column] += change
    [found] = audited(joined.T if transposed else joined).deviations
    assert (found.key, found.where, found.is_widespread) == ("k", f"row {row}", False)


def test_a_changed_expert_is_named():
    experts = OWN["experts"].copy()
    experts[3] *= 1.1
    [found] = audited(experts).deviations
    assert (found.where, round(found.slope, 3)) == ("every row of its matrix 3", 1.1)


def test_a_name_shows_two_weights_that_changed_places():
    own = {"attention.key.weight": OWN["k"], "attention.value.weight": OWN["v"]}
    [found] = audited(OWN["v"].T, "model.attention.key.weight_transposed", own).deviations
    assert (found.key, found.where) == ("attention.key.weight", "every row")


def test_a_batch_norm_that_was_folded_in_is_matched():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.BatchNorm2d(16))
    layers(3 * torch.randn(4, 8, 9, 9))
    torch.nn.init.uniform_(layers[1].weight, 0.5, 2)
    folded = torch.nn.utils.fuse_conv_bn_eval(*layers.eval())
    arrays = [folded.weight.detach().numpy(), folded.bias.detach().numpy()]
    weights = [GraphWeight("", "", ("0.weight",), Constant(each, each.shape), FLOAT32) for each in arrays]
    entries = audit(SimpleNamespace(weights=lambda: weights_of(layers)), weights)
    assert [(each.keys, each.deviations) for each in entries] == [(("0.weight",), ()), (("0.bias",), ())]


def compensated(weight, scales):
    """4-bit codes whose rounding errors are handed on to later columns, as GPTQ does."""
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(512, 24)) @ generator.normal(size=(24, 128)) + 2 * generator.normal(size=(512, 128))
    spread, left, codes = np.linalg.cholesky(np.linalg.inv(inputs.T @ inputs)).T, weight.copy(), np.zeros_like(weight)
    for column in range(128):
        codes[:, column] = np.clip(np.round(left[:, column] / scales), -8, 7)
        left -= np.outer((left[:, column] - codes[:, column] * scales) / spread[column, column], spread[column])
    return codes.astype(np.int8)


@pytest.mark.parametrize(("factor", "where"), [(1, None), (1.25, "every row"), (0.75, "every row"), (2, "row 5")])
def test_calibrated_rounding_is_sound_and_a_wrong_scale_on_it_is_not(factor, where):
    weight = matrices(w=(96, 128))["w"].astype(np.float32)
    scales = abs(weight).max(1) / 7
    codes = compensated(weight, scales)
    assert (abs(codes * scales[:, None] - weight) > 0.9 * scales[:, None]).any()
    scales[5 if where == "row 5" else slice(None)] *= factor
    entry = audited(codes, own={"w": weight}, scaling=Scaling(Constant(scales, scales.shape)))
    assert (entry.matched, [each.where for each in entry.deviations]) == (weight.size, [where] if where else [])


LAYERS = {key: each.astype(np.float32) for key, each in matrices(table=(40, 64), up=(64, 96), down=(96, 32)).items()}
IDS = {"ids": np.arange(40).reshape(2, 20)}
BOTH = {"op_types_to_quantize": ("MatMul", "Gather")}
QUANTISERS = {
    "dynamic": dynamic,
    "dynamic per channel": lambda *files: dynamic(*files, per_channel=True, weight_type=QuantType.QUInt8),
    "dynamic in 7 bits": lambda *files: dynamic(*files, per_channel=True, reduce_range=True),
    "qdq": lambda *files: static(*files, [IDS], per_channel=True),
    "blocks": in_blocks,
    "symmetric blocks and table": lambda *files: in_blocks(*files, is_symmetric=True, **BOTH),
    "blocks of 8 bits": lambda *files: in_blocks(*files, bits=8),
    "blocks as qdq": lambda *files: in_blocks(*files, quant_format=QuantFormat.QDQ),
    "hqq": lambda *files: in_blocks(*files, algo_config=HQQWeightOnlyQuantConfig(block_size=32)),
}


@pytest.fixture
def layers(tmp_path):
    text = """layers (int64[rows, length] ids) => (float[rows, length, 32] y) {
        x = Gather(table, ids)
        wide = MatMul(x, up)
        active = Relu(wide)
        y = MatMul(active, down)
    }"""
    return save_graph(tmp_path / "layers.onnx", text, LAYERS)


def twin_of(path):
    form, twin = float_form(read_graph(path)), path.with_name("twin.onnx")
    assert not form.obstacles
    weights = [each for each in form.weights.values() if each.scaling]
    stored = restore(original(LAYERS), weights, path.with_name("restored"))
    form.write(twin, {weight.place: each for weight, each in zip(weights, stored, strict=True)})
    return twin


def deviations_in(path):
    weights = list(float_form(read_graph(path)).weights.values())
    return [each for entry in audit(original(LAYERS), weights) for each in entry.deviations]


@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
def test_a_sound_quantisation_has_no_deviation_and_an_exact_twin(quantise, layers, tmp_path):
    path = quantise(layers, tmp_path / "quantised.onnx")
    assert deviations_in(path) == []
    desired = run_graph(layers, **IDS)["y"]
    assert abs(run_graph(path, **IDS)["y"] - desired).max() > 1e-4
    np.testing.assert_allclose(run_graph(twin_of(path), **IDS)["y"], desired, atol=1e-6)


@pytest.mark.parametrize("factor", [1.25, 0.75])
@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
def test_scales_that_are_a_quarter_off_are_found(quantise, factor, layers, tmp_path):
    path = quantise(layers, tmp_path / "quantised.onnx")
    names = (each.name for each in read_graph(path).model.graph.initializer)
    change_tensor(path, next(x for x in names if x.startswith("up") and "scale" in x), lambda scales: scales * factor)
    [found] = deviations_in(path)
    assert (found.key, found.is_widespread) == ("up", True)
    assert found.slope == pytest.approx(factor, abs=0.03)


def test_one_damaged_block_and_one_wrong_zero_point_are_found(layers, tmp_path):
    path = change_tensor(in_blocks(layers, tmp_path / "q4.onnx"), "up_Q4", lambda codes: codes[70, 1].fill(0x88))
    assert [(each.key, each.where) for each in deviations_in(path)] == [("up", "column 70")]
    path = QUANTISERS["dynamic per channel"](layers, tmp_path / "int8.onnx")
    change_tensor(path, "down_zero_point", lambda points: points + (np.arange(32) == 9))
    assert [(each.key, each.where) for each in deviations_in(path)] == [("down", "column 9")]


@pytest.mark.parametrize("name", ["dynamic", "qdq"])
def test_an_activation_that_is_read_with_a_wrong_zero_point_is_as_wrong_in_the_twin(name, layers, tmp_path):
    path = QUANTISERS[name](layers, tmp_path / "quantised.onnx")
    with edited(path) as model:
        readers = (node for node in model.graph.node if node.op_type in ("MatMulInteger", "DequantizeLinear"))
        reader = list(readers)[-1]
        dtype = np.uint8 if name == "dynamic" else np.int8
        model.graph.initializer.append(onnx.numpy_helper.from_array(dtype(120), "wrong"))
        reader.input[2] = "wrong"
    faulty, desired = run_graph(path, **IDS)["y"], run_graph(layers, **IDS)["y"]
    assert abs(run_graph(twin_of(path), **IDS)["y"] - faulty).max() < abs(desired - faulty).max() / 5


def test_int8_codes_of_a_stale_checkpoint_are_found():
    weight = OWN["q"]
    stale = weight + 0.15 * weight.std() * np.random.default_rng(1).normal(size=weight.shape)
    scales = (abs(stale).max(1) / 127).astype(np.float32)
    codes = np.round(stale / scales[:, None]).astype(np.int8)
    [found] = audited(codes, scaling=Scaling(Constant(scales, scales.shape))).deviations
    assert (found.key, found.is_widespread) == ("q", True)


def test_nameless_zeros_are_not_taken_for_a_vector_that_is_mostly_small():
    variances = np.random.default_rng(0).lognormal(0, 4, 64).astype(np.float32)
    assert audited(np.zeros(64, np.float32), own={"variances": variances}).keys == ()
