"""Strings, sequences, maps and optionals, and graphs that take only the user's inputs."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from replay.replaying import replay
from support.in_process import in_process  # noqa: F401
from support.onnx_graphs import matrices, save_graph

import onnxproof
from onnxproof.comparison.container_files import encoded, read_value
from onnxproof.comparison.values import Unlike, paired
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.values import boxed

ML = '"" : 18, "ai.onnx.ml" : 2'
CLASSIFIER = """g (float[n, 4] x) => (string[n] label, seq(map(string, float)) probabilities) {
    scores = MatMul(x, W)
    shares = Softmax(scores)
    best = ArgMax<axis = 1, keepdims = 0>(shares)
    label = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1, 2], values_strings = ["ant", "bee", "cat"]>(best)
    probabilities = ai.onnx.ml.ZipMap<classlabels_strings = ["ant", "bee", "cat"]>(shares)
}"""
PIPELINE = """g (string[n, 1] town, float[n, 1] age) => (float[n, 1] y) {
    code = ai.onnx.ml.LabelEncoder<keys_strings = ["Oslo", "Lima", "Köln"], values_floats = [1.0, 2.0, 3.0]>(town)
    y = Mul(code, age)
}"""
SEQUENCES = """g (seq(float[?]) parts, float[2] more) => (seq(float[?]) longer) {
    changed = Tanh(more)
    longer = SequenceInsert(parts, changed)
}"""
OPTIONAL = """g (optional(float[2]) maybe, float[2] x) => (float[2] y) {
    present = OptionalHasElement(maybe)
    y = If(present) <
        then_branch = yes () => (float[2] sum) { got = OptionalGetElement(maybe) sum = Add(got, x) },
        else_branch = no () => (float[2] alone) { alone = Neg(x) }
    >
}"""
MAP = """g (map(string, float) row) => (float[1, 2] y) {
    y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["height", "width"]>(row)
}"""
RESHAPE = "g (float[6, 35] x, int64[3] shape) => (float[?, ?, ?] y) { t = Tanh(x) y = Reshape(t, shape) }"


def save(path, text):
    return save_graph(path, text, matrices(W=(4, 3)) if "W" in text else None, ML)


def verify(original, candidate, **options):
    return onnxproof.verify(original, candidate, budget=0, **options)


@pytest.mark.parametrize(
    ("text", "right", "wrong", "complaint"),
    [
        (CLASSIFIER, 'values_strings = ["ant", "bee"', 'values_strings = ["ant", "Bee"', "label has"),
        (CLASSIFIER, 'labels_strings = ["ant", "bee"', 'labels_strings = ["bee", "ant"', "probabilities differs"),
        (CLASSIFIER, 'labels_strings = ["ant"', 'labels_strings = ["gnu"', "'gnu' at [0] instead of a map with 'ant'"),
        (PIPELINE, "Köln", "Koln", "y differs"),
        (SEQUENCES, "Tanh", "Sin", "longer differs"),
        (
            SEQUENCES,
            "SequenceInsert(parts, changed)",
            "Identity(parts)",
            "is a sequence of 3 instead of a sequence of 4",
        ),
        (OPTIONAL, "Neg", "Abs", "no maybe"),
        (MAP, '"height", "width"', '"width", "height"', "y differs"),
    ],
    ids=["label", "classes", "key", "category", "element", "length", "absent", "vocabulary"],
)
@pytest.mark.usefixtures("in_process")
def test_a_fault_fails_live_and_on_the_saved_cases(tmp_path, text, right, wrong, complaint):
    original, faulty = save(tmp_path / "a.onnx", text), save(tmp_path / "b.onnx", text.replace(right, wrong))
    report = verify(original, original, save_cases=tmp_path / "cases")
    assert report.verdict == "pass", report.reason
    assert replay(tmp_path / "cases").verdict == "pass"
    for report in (verify(original, faulty), replay(tmp_path / "cases", faulty)):
        assert report.verdict == "fail"
        assert complaint in report.reason
        assert not any("stopped early" in note for note in report.notes)


@pytest.mark.usefixtures("in_process")
def test_every_category_and_an_unknown_one_are_tried(tmp_path):
    towns, codes = (", ".join(form.format(number) for number in range(600)) for form in ('"town {}"', "{}.5"))
    text = PIPELINE.replace('"Oslo", "Lima", "Köln"', towns).replace("1.0, 2.0, 3.0", codes)
    original = save(tmp_path / "a.onnx", text)
    for right, wrong in (('"town 417"', '"Town 417"'), ("]>(town)", "], default_float = 9.0>(town)")):
        report = onnxproof.verify(original, save(tmp_path / "b.onnx", text.replace(right, wrong)), diagnose=False)
        assert report.verdict == "fail"


def test_containers_cross_between_processes_and_runtimes(tmp_path):
    path = save(tmp_path / "a.onnx", SEQUENCES)
    assert verify(path, path, runtime=["onnxruntime", "reference"]).verdict == "pass"


@pytest.mark.usefixtures("in_process")
def test_onnxs_own_files_of_sequences_and_optionals(tmp_path):
    (data := tmp_path / "test_data_set_0").mkdir()
    ones = np.ones(2, np.float32)
    save(tmp_path / "model.onnx", OPTIONAL)
    for maybe, result, verdict in ((ones, 2 * ones, "pass"), (None, -ones, "pass"), (None, 2 * ones, "fail")):
        messages = numpy_helper.from_optional(maybe, "maybe"), *map(numpy_helper.from_array, (ones, result), "xy")
        for name, message in zip(("input_0", "input_1", "output_0"), messages, strict=True):
            (data / f"{name}.pb").write_bytes(message.SerializeToString())
        assert replay(tmp_path).verdict == verdict
    assert verify(tmp_path / "model.onnx", tmp_path / "model.onnx", inputs=data).verdict == "pass"
    with pytest.raises(OnnxproofError, match=r"holds a container.*takes object"):
        replay(tmp_path, save(tmp_path / "other.onnx", PIPELINE))


@pytest.mark.usefixtures("in_process")
def test_a_graph_that_takes_no_guess_is_verified_on_the_users_inputs(tmp_path):
    path = save(tmp_path / "a.onnx", RESHAPE)
    with pytest.raises(OnnxproofError, match="Give arrays that it takes with --inputs"):
        verify(path, path)
    inputs = {"x": np.linspace(-1, 1, 210).reshape(6, 35), "shape": np.array([2, 15, 7])}
    report = verify(path, path, inputs=inputs)
    assert (report.verdict, len(report.cases)) == ("pass", 6)
    assert any(each.what.startswith("inputs unlike yours") for each in report.untested)
    assert verify(path, save(tmp_path / "b.onnx", RESHAPE.replace("Tanh", "Sin")), inputs=inputs).verdict == "fail"
    with pytest.raises(OnnxproofError, match="rejects sample_1"):
        verify(path, path, inputs=inputs | {"shape": np.array([2, 2, 2])})


@pytest.mark.usefixtures("in_process")
def test_the_users_strings_and_empty_tensors(tmp_path):
    path = save(tmp_path / "a.onnx", PIPELINE)
    inputs = {"town": np.array([["Lima"], ["Rome"]]), "age": np.array([[30.0], [41.0]])}
    np.savez(tmp_path / "rows.npz", **inputs)
    for given_inputs in (inputs, tmp_path / "rows.npz"):
        assert verify(path, path, inputs=given_inputs, val_range=["[1,90]"]).verdict == "pass"
    with pytest.raises(OnnxproofError, match="town in sample_1 holds"):
        verify(path, path, inputs=inputs | {"town": np.ones((2, 1))})
    empty = save(tmp_path / "b.onnx", "g (float[3] x, double[0] like) => (double[3] y) { y = CastLike(x, like) }")
    assert verify(empty, empty).verdict == "pass"


_TENSORS = st.lists(st.integers(-2, 2), max_size=2).map(lambda numbers: np.array(numbers, np.float32))
_MAPS = st.dictionaries(st.sampled_from(["a", "é"]), st.sampled_from([0.5, 2.0]), min_size=1)
_CONTAINERS = st.one_of(
    st.none(), _MAPS, *(st.lists(each, max_size=2) for each in (_TENSORS, _MAPS, st.lists(_TENSORS, max_size=2)))
)


def _plainly(value):
    if isinstance(value, list):
        return list(map(_plainly, value))
    return tuple(value.tolist()) if isinstance(value, np.ndarray) else value


@settings(max_examples=150, derandomize=True, deadline=None)
@given(_CONTAINERS, _CONTAINERS)
def test_a_saved_container_equals_another_exactly_if_it_did_before(tmp_path_factory, one, other):
    path = tmp_path_factory.getbasetemp() / "value.pb"
    path.write_bytes(encoded(one, "value").SerializeToString())
    for value in (one, other):
        pair = paired(read_value(path)["value"], boxed(value))
        is_equal = not isinstance(pair, Unlike) and np.array_equal(pair.actual, pair.desired)
        assert is_equal == (_plainly(one) == _plainly(value))


def test_a_damaged_tensor_is_not_taken_for_a_container(tmp_path):
    tensor = onnx.TensorProto(dims=[3], data_type=onnx.TensorProto.FLOAT, raw_data=b"abcd")
    (tmp_path / "a.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(OnnxproofError, match="damaged"):
        read_value(tmp_path / "a.pb")
