import json

import pytest
from detection.checkpoint_folders import SAFETENSORS, torch_archive
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json
from onnxproof.detection.files import check_weights_file

QUICK = settings(max_examples=60, derandomize=True, database=None, deadline=None)
OBJECTS = st.dictionaries(st.text(), st.none() | st.integers() | st.text() | st.lists(st.booleans()), max_size=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@QUICK
@given(
    OBJECTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]), st.sampled_from(["\n", "\r\n"])
)
def test_json_reads_the_same_however_it_was_saved(folder, value, encoding, newline):
    text = json.dumps(value, indent=2, ensure_ascii=False).replace("\n", newline)
    (folder / "config.json").write_bytes(text.encode(encoding))
    assert read_json(folder / "config.json") == value


@QUICK
@given(st.binary().map(lambda content: b"[" + content + b"{"))
@example(b"")
@example(b"[" * 200_000)
@example(b"9" * 5000)
@example('{"label": "négatif"}'.encode("cp1252"))
def test_broken_json_is_a_short_error_that_names_the_file(folder, content):
    (folder / "config.json").write_bytes(content)
    with pytest.raises(OnnxproofError, match=r"config\.json") as caught:
        read_json(folder / "config.json")
    assert len(str(caught.value)) < 200 + len(str(folder))


@pytest.mark.parametrize(
    ("name", "content"),
    [("model.safetensors", SAFETENSORS), ("model.bin", torch_archive())],
    ids=["safetensors", "bin"],
)
@QUICK
@given(share=st.floats(0, 1, exclude_max=True))
def test_weights_cut_anywhere_are_refused(folder, name, content, share):
    (folder / name).write_bytes(content[: int(len(content) * share)])
    with pytest.raises(OnnxproofError, match=name):
        check_weights_file(folder / name)


@QUICK
@given(st.binary() | OBJECTS.map(lambda value: json.dumps(value).encode()))
def test_a_garbled_safetensors_header_is_refused(folder, header):
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"data")
    with pytest.raises(OnnxproofError, match="damaged"):
        check_weights_file(folder / "model.safetensors")
