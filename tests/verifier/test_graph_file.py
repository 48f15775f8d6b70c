"""Whatever a file holds, reading it either works or raises GraphError."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxproof import GraphError
from onnxproof.core.graph_names import DYNAMIC_AXES_KEY, TRACED_BOUNDS_KEY
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.inspection import active_dropouts, compared_numbers, lookup_tables

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
TABLE = np.arange(1200, dtype=np.float32).reshape(300, 4)


def small_model(location="weights.bin"):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        lookup (int64[rows] ids) => (float[rows, 4] shifted, bool[rows] hit) {
            seven = Constant<value_int = 7>()
            hit = Equal(ids, seven)
            picked = Gather(table, ids)
            shifted = Add(picked, bias)
        }
    """)
    bias = onnx.TensorProto(name="bias", dims=[4], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    bias.external_data.add(key="location", value=location)
    bias.external_data.add(key="offset", value="0")
    model.graph.initializer.extend([bias, onnx.numpy_helper.from_array(TABLE, "table")])
    onnx.helper.set_model_props(model, {DYNAMIC_AXES_KEY: '["rows"]', TRACED_BOUNDS_KEY: "[9]"})
    return model


WHOLE = small_model().SerializeToString()
TABLE_AT = WHOLE.index(TABLE.tobytes())
STRUCTURE = [*range(TABLE_AT), *range(TABLE_AT + TABLE.nbytes, len(WHOLE))]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    (folder / "weights.bin").write_bytes(bytes(16))
    return folder / "model.onnx"


def opens(path, content):
    """Goes through all that is asked of a graph before the runtime sees it."""
    path.write_bytes(content)
    try:
        graph = read_graph(path)
    except GraphError as error:
        assert str(path.parent) in str(error)
        return False
    assert all(isinstance(port.name, str) for port in (*graph.inputs, *graph.outputs))
    assert all(number >= 2 for number in compared_numbers([graph]))
    assert all(table.mapped().ndim == 2 for table in lookup_tables([graph]))
    assert graph.checker_complaint() != ""
    return True


def test_a_whole_graph_is_read_without_its_weights(path):
    assert opens(path, WHOLE)
    graph = read_graph(path)
    assert graph.model.ByteSize() < TABLE.nbytes
    assert np.array_equal(graph.stored["table"].mapped(), TABLE)
    assert (graph.asked_dynamic, compared_numbers([graph]), graph.checker_complaint()) == (["rows"], {7, 9}, None)


@quick
@given(st.binary(max_size=64))
def test_garbage_is_refused(path, content):
    assert not opens(path, content)


def test_a_file_that_ends_within_the_graph_is_refused(path):
    graph = small_model().graph.SerializeToString()
    graph_end = WHOLE.index(graph) + len(graph)
    assert not any(opens(path, WHOLE[:end]) for end in STRUCTURE if end <= graph_end)


@quick
@given(st.dictionaries(st.sampled_from(STRUCTURE), st.integers(0, 255), min_size=1, max_size=2))
def test_changed_bytes_raise_nothing_but_graph_error(path, changes):
    opens(path, bytes(changes.get(index, byte) for index, byte in enumerate(WHOLE)))


@pytest.mark.parametrize("location", ["", "../weights.bin", "absent.bin", "x" * 300])
def test_external_data_must_be_a_file_in_the_folder(tmp_path, location):
    (tmp_path / "weights.bin").write_bytes(bytes(16))
    (tmp_path / "inner").mkdir()
    assert not opens(tmp_path / "inner" / "model.onnx", small_model(location).SerializeToString())


@pytest.mark.parametrize(
    ("options", "active"),
    [
        ("", False),
        (", half", False),
        (", half, off", False),
        (", zero, on", False),
        (", half, on", True),
        (", , on", True),
    ],
)
def test_only_dropout_that_drops_something_is_active(tmp_path, options, active):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        drop (float[4] x) => (float[4] y)
        <float half = {{0.5}}, float zero = {{0}}, bool on = {{1}}, bool off = {{0}}> {{
            y = Dropout(x{options})
        }}
    """)
    onnx.save(model, tmp_path / "model.onnx")
    assert active_dropouts(read_graph(tmp_path / "model.onnx")) == ["y"] * active
