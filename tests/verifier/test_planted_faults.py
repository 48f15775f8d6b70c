"""Each fault is planted in a copy of an export that passes, and must be found and named."""

import onnx
import pytest
from support.graph_edits import (
    change_weight,
    edited,
    nodes,
    rename_results,
    rename_uses,
    rewrite_input,
    rewrite_output,
)
from support.qa_bert import VOCABULARY

import onnxproof
from onnxproof import (
    AtolError,
    GraphError,
    NumberOfInputsMatchError,
    NumberOfOutputsMatchError,
    OutputMatchError,
    ShapeError,
)


def changed_weight(model):
    change_weight(model, (16, 16), lambda values: values.put(3, values.flat[3] + 0.01))


def tanh_for_erf(model):
    index, erf = next((index, node) for index, node in enumerate(model.graph.node) if node.op_type == "Erf")
    approximation = nodes(f"""
        erf_in = Identity({erf.input[0]})
        three = Constant<value_float = 3.0>()
        cubic = Constant<value_float = 0.08943>()
        slope = Constant<value_float = 1.1283792>()
        cube = Pow(erf_in, three)
        term = Mul(cube, cubic)
        total = Add(erf_in, term)
        scaled = Mul(total, slope)
    """)
    erf.op_type, erf.input[0] = "Tanh", "scaled"
    for node in reversed(approximation):
        model.graph.node.insert(index, node)


def wrong_epsilon(model):
    for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "epsilon"):
        attribute.f = 1e-5


def ignored_mask(model):
    rewrite_input(model, "attention_mask", "one = Constant<value_int = 1>()\nwrong = Max(attention_mask, one)")


def ignored_segments(model):
    rewrite_input(model, "token_type_ids", "wrong = Sub(token_type_ids, token_type_ids)")


def exchanged_inputs(model):
    rename_uses(model.graph, {"attention_mask": "token_type_ids", "token_type_ids": "attention_mask"})


def exchanged_outputs(model):
    rename_results(model.graph, {"start_logits": "end_logits", "end_logits": "start_logits"})


def reordered_outputs(model):
    model.graph.output.reverse()


def not_a_number(model):
    rewrite_output(model, "end_logits", "zero = Sub(right, right)\nwrong = Div(zero, zero)")


def extra_axis(model):
    rewrite_output(model, "end_logits", "last = Constant<value_ints = [2]>()\nwrong = Unsqueeze(right, last)")


def wrong_type(model):
    rewrite_output(model, "end_logits", "wrong = Cast<to = 11>(right)")
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE


def frozen_batch(model):
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 2


def length_frozen_inside(model):
    rewrite_output(model, "end_logits", "traced = Constant<value_ints = [0, 16]>()\nwrong = Reshape(right, traced)")


def dropout_left_on(model):
    text = """
        ratio = Constant<value_float = 0.3>()
        training = Constant<value = bool {1}>()
        wrong = Dropout(right, ratio, training)
    """
    rewrite_output(model, "end_logits", text)


def random_noise(model):
    rewrite_output(model, "end_logits", "noise = RandomUniformLike(right)\nwrong = Add(right, noise)")


def missing_output(model):
    del model.graph.output[1]


def renamed_output(model):
    rename_results(model.graph, {"end_logits": "output_1"})
    model.graph.output[1].name = "output_1"


def extra_input(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("temperature", onnx.TensorProto.FLOAT, [1]))


def drop_input(model, name, constant):
    text = f"sizes = Shape(input_ids)\nwrong = ConstantOfShape<value = int64[1] {{{constant}}}>(sizes)"
    rewrite_input(model, name, text)
    model.graph.input.remove(next(value for value in model.graph.input if value.name == name))


def dropped_mask(model):
    drop_input(model, "attention_mask", 1)


def dropped_segments(model):
    drop_input(model, "token_type_ids", 0)


def wrong_at_one_length(model):
    text = """
        length = Shape<start = 1>(right)
        unlucky = Constant<value_int = 93>()
        hit = Equal(length, unlucky)
        negated = Neg(right)
        wrong = Where(hit, negated, right)
    """
    rewrite_output(model, "end_logits", text)


def wrong_for_one_token(model):
    change_weight(model, (len(VOCABULARY), 16), lambda values: values[57].fill(0.1))


def rows_leak(model):
    text = """
        rows = Constant<value_ints = [0]>()
        wrong_in_batches = ReduceMax(right, rows)
        wrong = Max(right, wrong_in_batches)
    """
    rewrite_output(model, "end_logits", text)


def unknown_operator(model):
    next(node for node in model.graph.node if node.op_type == "Erf").op_type = "Erv"


FAULTS = [
    (changed_weight, "tolerance", AtolError, "differs by"),
    (tanh_for_erf, "tolerance", AtolError, "differs by"),
    (wrong_epsilon, "tolerance", AtolError, "differs by"),
    (ignored_mask, "tolerance", AtolError, "padded"),
    (ignored_segments, "tolerance", AtolError, "differs by"),
    (exchanged_inputs, "tolerance", AtolError, "attention_mask and token_type_ids look exchanged"),
    (exchanged_outputs, "tolerance", AtolError, "start_logits and end_logits look exchanged"),
    (wrong_at_one_length, "tolerance", AtolError, "sequence_length=93"),
    (wrong_for_one_token, "tolerance", AtolError, "differs by"),
    (rows_leak, "tolerance", AtolError, "end_logits"),
    (not_a_number, "not_finite", OutputMatchError, "end_logits is NaN"),
    (dropout_left_on, "not_repeatable", OutputMatchError, "has dropout left on"),
    (random_noise, "not_repeatable", OutputMatchError, "same input twice"),
    (wrong_type, "output_mismatch", OutputMatchError, "float64 instead of float32"),
    (renamed_output, "output_mismatch", OutputMatchError, "lacks the output end_logits"),
    (reordered_outputs, "output_mismatch", OutputMatchError, "order"),
    (missing_output, "output_count", NumberOfOutputsMatchError, "lacks the output end_logits"),
    (extra_input, "input_count", NumberOfInputsMatchError, "temperature"),
    (dropped_mask, "input_count", NumberOfInputsMatchError, "no input attention_mask"),
    (dropped_segments, "input_count", NumberOfInputsMatchError, "no input token_type_ids"),
    (extra_axis, "shape", ShapeError, "has the shape"),
    (frozen_batch, "frozen_axis", ShapeError, "batch_size"),
    (length_frozen_inside, "crash", GraphError, "which the original accepts"),
    (unknown_operator, "invalid_graph", GraphError, "cannot load"),
]


def assert_fails(report, kind, error_class, phrase):
    assert (report.verdict, bool(report)) == ("fail", False)
    assert report.findings[0].kind == kind, report.reason
    with pytest.raises(error_class, match=phrase) as raised:
        report.raise_for_verdict()
    assert raised.value.report is report


@pytest.mark.parametrize(("plant", "kind", "error_class", "phrase"), FAULTS, ids=[row[0].__name__ for row in FAULTS])
def test_a_planted_fault_is_found(qa_model, qa_export, plant, kind, error_class, phrase):
    with edited(qa_export / "model.onnx") as model:
        plant(model)
    # With no budget there are no sweeps, so each fault must be found by the probe that is aimed at it.
    budget = None if plant is wrong_at_one_length else 0
    assert_fails(onnxproof.verify(qa_model, qa_export, budget=budget), kind, error_class, phrase)


def test_a_truncated_graph_is_invalid(qa_model, qa_export):
    path = qa_export / "model.onnx"
    path.write_bytes(path.read_bytes()[:5000])
    assert_fails(onnxproof.verify(qa_model, qa_export), "invalid_graph", GraphError, "cut short")


def test_external_data_passes_until_it_is_cut_or_lost(qa_model, qa_export):
    path, data = qa_export / "model.onnx", qa_export / "model.onnx_data"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=data.name)
    report = onnxproof.verify(qa_model, qa_export, budget=0)
    assert report
    assert [record.path for record in report.files] == ["model.onnx", "model.onnx_data"]
    data.write_bytes(data.read_bytes()[:-1])
    assert_fails(onnxproof.verify(qa_model, qa_export), "invalid_graph", GraphError, "cut short")
    data.unlink()
    assert_fails(onnxproof.verify(qa_model, qa_export), "invalid_graph", GraphError, "missing")
