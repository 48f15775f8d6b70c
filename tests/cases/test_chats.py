import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from onnxproof import OnnxproofError
from onnxproof.cases.readers.paths import read_paths

QUESTION = {"type": "text", "text": "What is it?"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    (folder / "pictures").mkdir()
    Image.new("RGB", (5, 4), "red").save(folder / "pictures" / "a.png")
    return folder


def read(folder, record):
    (folder / "chats.jsonl").write_text(json.dumps(record))
    return read_paths([folder / "chats.jsonl"]).samples


def asking(part, **more):
    return {"messages": [{"role": "user", "content": [part, QUESTION]}], **more}


@pytest.mark.parametrize(
    "record",
    [
        asking({"type": "image", "path": "pictures/a.png"}),
        asking({"type": "image", "image": "pictures\\a.png"}),
        asking({"type": "image_url", "image_url": {"url": "pictures/a.png"}}),
        asking({"type": "image", "text": None}, images=["pictures/a.png"]),
        asking({"type": "image", "url": "pictures/a.png"})["messages"],
    ],
)
def test_each_usual_spelling_gives_the_same_chat(folder, record):
    [chat] = read(folder, record)

    [message] = chat.messages
    assert (chat.source, message.role, message.parts[1]) == ("chats.jsonl:1", "user", "What is it?")
    np.testing.assert_array_equal(message.parts[0], np.broadcast_to((255, 0, 0), (4, 5, 3)))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (asking({"type": "image", "url": "https://example.com/a.png"}), "reads only files"),
        (asking({"type": "image", "path": "b.png"}), r"b\.png, which is no file"),
        (asking({"type": "image"}), "without a file"),
        (asking({"type": "video", "path": "a.mp4"}), "type video"),
        (asking(QUESTION, images=["pictures/a.png"]), "no message has a place for"),
        ({"messages": [{"content": "Hello"}]}, "cannot be read"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(folder, record, cause):
    with pytest.raises(OnnxproofError, match=f"line 1, .*{cause}"):
        read(folder, record)


KEYS = st.sampled_from(["role", "content", "type", "text", "path", "image", "image_url", "url"])
LEAVES = st.none() | st.integers() | st.sampled_from(["", "user", "text", "image", "audio", "pictures/a.png", "\0"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3))


@given(VALUES)
@settings(max_examples=100, derandomize=True, deadline=None)
def test_any_content_is_read_or_refused_with_a_message(folder, content):
    try:
        outcome = read(folder, {"messages": [{"role": "user", "content": content}]})[0].source
    except OnnxproofError as error:
        outcome = str(error)

    assert "chats.jsonl" in outcome or "a.png" in outcome
