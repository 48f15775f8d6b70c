import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onnxproof.comparison.arrays import read_arrays
from onnxproof.core.errors import OnnxproofError

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)

WRITERS = {
    "x.npy": np.save,
    "x.npz": lambda file, array: np.savez(file, x=array),
    "compressed.npz": lambda file, array: np.savez_compressed(file, x=array),
    "x.safetensors": lambda file, array: file.write(safetensors.numpy.save({"x": array.copy(order="C")})),
    "x.pb": lambda file, array: file.write(onnx.numpy_helper.from_array(array, "x").SerializeToString()),
}
SAMPLE = np.arange(12, dtype=np.float32).reshape(3, 4)


def write(folder, name, array=SAMPLE):
    with (folder / name).open("wb") as file:
        WRITERS[name](file, array)
    return folder / name


def refusal(path):
    with pytest.raises(OnnxproofError) as caught:
        read_arrays(path)
    message = str(caught.value)
    assert str(path) in message
    assert len(message) < len(str(path)) + 250
    return message


@pytest.mark.parametrize("name", WRITERS)
@SEEDED
@given(
    array=arrays.arrays(st.sampled_from(list("?bhiqBHIQefdF")), arrays.array_shapes(min_dims=0, min_side=0)),
    order=st.sampled_from("CF"),
)
def test_round_trip(tmp_path_factory, name, array, order):
    read = read_arrays(write(tmp_path_factory.mktemp("arrays"), name, array.copy(order=order)))
    assert list(read) == ["x"]
    np.testing.assert_array_equal(read["x"], array, strict=True)


@pytest.mark.parametrize("name", ["x.safetensors", "x.pb"])
def test_bfloat16(tmp_path, name):
    array = read_arrays(write(tmp_path, name, SAMPLE.astype(ml_dtypes.bfloat16)))["x"]
    assert array.dtype == ml_dtypes.bfloat16
    assert array.tolist() == SAMPLE.tolist()


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pb"])
def test_text(tmp_path, name):
    assert read_arrays(write(tmp_path, name, np.array(["cat", "größe"])))["x"].tolist() == ["cat", "größe"]


@pytest.mark.parametrize("name", WRITERS)
def test_upper_case_extension(tmp_path, name):
    path = write(tmp_path, name)
    assert read_arrays(path.rename(path.with_suffix(path.suffix.upper())))["x"].tolist() == SAMPLE.tolist()


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_data_stays_on_disk(tmp_path, name):
    path = write(tmp_path, name, np.ones(2**20))
    tracemalloc.start()
    array = read_arrays(path)["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 8


@pytest.mark.parametrize("name", WRITERS)
def test_every_truncation_is_refused(tmp_path, name):
    path = write(tmp_path, name)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        assert ("cut short" if length else "is empty") in refusal(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
@SEEDED
@given(garbage=st.binary(min_size=1, max_size=40), where=st.floats(0, 1))
def test_garbage_gives_arrays_or_our_error(tmp_path_factory, name, garbage, where):
    path = write(tmp_path_factory.mktemp("garbage"), name)
    content = path.read_bytes()
    start = int(where * len(content))
    path.write_bytes(content[:start] + garbage + content[start + len(garbage) :])
    try:
        read = read_arrays(path)
    except OnnxproofError:
        refusal(path)
    else:
        assert all(len(array.tobytes()) == array.nbytes for array in read.values())


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "compressed.npz"])
def test_pickles_are_refused(tmp_path, name):
    assert "pickled" in refusal(write(tmp_path, name, np.array([{}], dtype=object)))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("x.safetensors", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        ("x.csv", b"1,2\n", ".npy, .npz, .safetensors, .pb"),
        ("x.npy", b"1,2\n3,4\n5,6\n", "not a .npy file"),
        ("x.safetensors", safetensors.numpy.save({}), "holds no arrays"),
        ("x.pb", onnx.helper.make_model(onnx.GraphProto()).SerializeToString(), "not an ONNX TensorProto"),
    ],
)
def test_other_content_is_named(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert expected in refusal(tmp_path / name)


def test_wrong_extension_missing_file_and_folder(tmp_path):
    assert "looks like a .npz" in refusal(write(tmp_path, "x.npz").rename(tmp_path / "y.npy"))
    assert "No such file" in refusal(tmp_path / "absent.npy")
    assert "is a folder" in refusal(tmp_path)
