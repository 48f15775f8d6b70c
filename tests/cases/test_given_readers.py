import base64
import csv
import io
import json
import struct
import wave
import zipfile
import zlib

import numpy as np
import onnx
import pytest
import soundfile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.numpy import save_file

from onnxproof import OnnxproofError
from onnxproof.cases.readers import intake
from onnxproof.cases.readers.paths import read_paths

QUICK = settings(max_examples=40, derandomize=True, deadline=None, database=None)
TEXTS = ["Größe 42, bitte", "It's “fine”; really"]
TABLE = 'id,text\n1,"Größe 42, bitte"\n2,It\'s “fine”; really\n'
IDS = np.array([[5, 6, 7]])
GUID_END = bytes.fromhex("000000001000800000aa00389b71")
TONE = np.sin(np.arange(80) / 5) * 0.9


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")

    def read(name, content, *columns):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_paths([folder / name], columns)

    return read


def saved(save, *arguments, **options):
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


def encoded(data):
    return {"array": base64.b64encode(data).decode(), "polygraphy_class": "ndarray"}


def wav(values, code=1, channels=1, rate=8000, extensible=False):
    width = values.shape[-1] if values.ndim == 2 else values.itemsize
    form = struct.pack("<HHIIHH", 0xFFFE if extensible else code, channels, rate, 0, channels * width, 8 * width)
    form += struct.pack("<HHIH", 22, 8 * width, 0, code) + GUID_END if extensible else b""
    chunks = [(b"LIST", b"odd"), (b"fmt ", form), (b"data", values.tobytes())]
    body = b"".join(kind + struct.pack("<I", len(data)) + data + bytes(len(data) % 2) for kind, data in chunks)
    return b"RIFF" + struct.pack("<I", len(body) + 4) + b"WAVE" + body


def png_declaring(width, height):
    content = saved(Image.new("RGB", (1, 1)).save, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.TXT", "\r\n".join(["", *TEXTS, " "])),
        ("a.txt", "\r".join(TEXTS)),
        ("a.csv", TABLE),
        ("a.CSV", 'sep=;\r\nMy reviews;;\r\n;;\r\n Text ;Label;\r\nGröße 42, bitte;1\r\n\r\n"It\'s “fine”; really";0'),
        ("a.tsv", "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in TEXTS)),
        ("a.jsonl", f'{{"id": 1, "text": "{TEXTS[0]}"}}\r\n\r\n"{TEXTS[1]}"'),
    ],
)
def test_texts_as_people_save_them(read, name, content, encoding):
    result = read(name, content.encode(encoding))
    assert [(each.text, each.pair) for each in result.samples] == [(text, None) for text in TEXTS]
    assert any("Windows-1252" in note for note in result.notes) == (encoding == "cp1252")


def test_pairs_are_found_by_their_names_and_announced(read):
    result = read("qa.csv", 'Context,id,Question\n"Two\nlines",1,Why?\nb,2,a\n')
    assert [(each.line, each.text, each.pair) for each in result.samples] == [(2, "Why?", "Two\nlines"), (4, "a", "b")]
    assert result.notes == ["The texts of qa.csv are those under Question and Context."]


@pytest.mark.parametrize("text", ["Viel Spaß…\nMüller", "café", "€5", "1 £"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_short_texts_keep_their_letters(read, text, encoding):
    assert [each.text for each in read("a.txt", text.encode(encoding)).samples] == text.split("\n")


@pytest.mark.parametrize(
    ("name", "content", "texts", "note"),
    [
        ("a.tsv", 'text\tlabel\n"Open\t1\nmid\t0\nshut"\t1', ['"Open', "mid", 'shut"'], "quotes as part"),
        ("a.tsv", 'text\tlabel\n"Hi" she said\t1', ['"Hi" she said'], "quotes as part"),
        ("a.tsv", 'text\tlabel\n"Two\nlines"\t1\n"a ""b"""\t0', ["Two\nlines", 'a "b"'], "under text"),
        ("a.tsv", '"text"\t"label"\n"1"\t"a"\t\n"2"\t"b"\t', ["a", "b"], "start with a number"),
        ("a.csv", "id,text\n1,7,a\n2,9,b", ["a", "b"], "start with a number"),
        ("a.csv", "id,text\n1,a,\n2,b,", ["a", "b"], "under text"),
        ("a.csv", ",text\n0,a\n1,\n2,b", ["a", "b"], "empty text: a.csv:3"),
        ("a.jsonl", '{"text": null}\n{"text": "a"}\n" "', ["a"], "empty text: a.jsonl:1, a.jsonl:3"),
    ],
)
def test_untidy_tables_lose_no_text_and_say_how_they_were_read(read, name, content, texts, note):
    result = read(name, content)
    assert [each.text for each in result.samples] == texts
    assert note in " ".join(result.notes)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "Export\ntext;Titel;Mein Text\na;b;c"), ("a.jsonl", '{"text": "a", "Titel": "b", "Mein Text": "c"}')],
)
def test_chosen_columns_win(read, name, content):
    assert [(each.text, each.pair) for each in read(name, content, "mein_text", "Titel").samples] == [("c", "b")]
    with pytest.raises(OnnxproofError, match=r"Title.*Check --column"):
        read(name, content, "Title")


def test_a_chosen_key_may_hold_a_chat(read):
    record = {"prompt": "a", "chosen": [{"role": "user", "content": "b"}]}
    assert read("a.jsonl", json.dumps(record), "chosen").samples[0].messages[0].parts == ("b",)


REFUSALS = [
    ("a.txt", "", "a.txt is empty"),
    ("a.txt", " \n\n", "holds no samples"),
    ("a.txt", "ü\n".encode() + b"caf\xe9", "line 2, is not valid utf-8"),
    ("a.txt", "a\n" * 1001, "over 1000 samples"),
    ("a.txt", "a" * 100_001, "line 1, has a text of over"),
    ("a.txt", "version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ("a.csv", "id,kind,body\n1,text,Hello\n2,text,Bye", "no header"),
    ("a.csv", "prompt,review\na,b", "not clear which of these is the text: prompt, review"),
    ("a.csv", "text,text\na,b", "not clear"),
    ("a.csv", "id,text\n1,a\n2,Hello, world", "line 3, has 3 cells"),
    ("a.csv", 'id,text\n1,"a\n2,b', "line 2, has a quote"),
    ("a.csv", "id,text\n1,Hello, world\n2,Bye, you", "line 2, has 3 cells"),
    ("a.csv", b"PK\x03\x04", "workbook"),
    ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2, is not valid JSON"),
    ("a.jsonl", '{"text": 1}', "line 1, holds neither"),
    ("a.jsonl", '"\\ud83d"', "half of a character"),
    ("a.json", '[{"x": {"tensor": "gAI="}}]', "pickled"),
    ("a.json", json.dumps({"x": encoded(saved(np.save, np.array([{}])))}), "x in run 1 .* not an array of numbers"),
    ("a.json", '{"lst": []}', "outputs"),
    ("a.json", '[{"text": "a"}]', "Texts go in"),
    ("a.npz", saved(np.savez, x=np.array([{}])), "pickled"),
    ("a.m4a", "ID3", "Save it as WAV or FLAC"),
    ("a.wav", "ID3", "cannot be read as audio"),
    ("a.wav", wav(TONE, code=3)[:-90], "cut short"),
    ("a.tif", saved(Image.new("I", (2, 2), 999).save, "TIFF"), "no fixed scale"),
    ("a.wav", wav(TONE * 30000, code=3), "far outside"),
    ("a.wav", wav(np.zeros(121_000, "u1"), rate=1000), "over 120 seconds"),
    ("a.png", "<html>", "cannot be read as an image"),
    ("a.png", png_declaring(9000, 9000), "over 64,000,000 pixels"),
    ("a.png", png_declaring(90_000, 90_000), "over 64,000,000 pixels"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_refusals_name_the_cause(read, name, content, message):
    with pytest.raises(OnnxproofError, match=message):
        read(name, content)


def test_packed_arrays_are_measured_before_they_are_unpacked(read, monkeypatch):
    packed = saved(np.savez_compressed, x=np.zeros(1 << 20))
    monkeypatch.setattr(intake, "MOST_BYTES", intake.MIB)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    for name, content in (("a.npz", packed), ("a.json", json.dumps({"x": encoded(packed)}))):
        with pytest.raises(OnnxproofError, match="once unpacked"):
            read(name, content)


def test_polygraphy_old_and_new(read):
    plain, packed = saved(np.save, IDS), saved(np.savez, IDS)
    forms = [encoded(plain), encoded(packed), {"array": plain.decode("latin-1")}, {"values": encoded(plain)}]
    samples = read("in.json", json.dumps([{"x:0": form} for form in forms])).samples
    assert [(each.source, each.arrays["x:0"].tolist()) for each in samples] == [
        (f"in.json:{number}", IDS.tolist()) for number in (1, 2, 3, 4)
    ]


def test_array_files_and_test_data_sets(tmp_path):
    np.save(tmp_path / "x.npy", IDS)
    save_file({"ids": IDS}, tmp_path / "x.safetensors")
    for number, name in ((10, None), (2, "ids")):
        folder = tmp_path / "zoo" / f"test_data_set_{number}"
        folder.mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(IDS, name), folder / "input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(IDS + 1), folder / "output_0.pb")
    samples = read_paths([tmp_path / "x.npy", tmp_path / "x.safetensors", tmp_path / "zoo", folder]).samples
    assert [(each.source.rstrip("/"), each.positional) for each in samples] == [
        ("x.npy", True),
        ("x.safetensors", False),
        ("zoo/test_data_set_2", False),
        ("zoo/test_data_set_10", True),
        ("test_data_set_2", False),
    ]
    assert all([array.tolist() for array in each.arrays.values()] == [IDS.tolist()] for each in samples)


def test_a_folder_of_images(tmp_path):
    grey = np.array([[0, 100, 255], [255, 255, 7]], np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(grey).save(tmp_path / "grey.PNG")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey).convert("P").save(tmp_path / "palette.gif")
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=turned)
    clear = grey == 255
    Image.fromarray(np.where(clear, 1, grey * np.uint16(257))).save(tmp_path / "deep_clear.png", transparency=1)
    Image.fromarray(grey.astype(np.int32)).save(tmp_path / "int32.tif")
    Image.fromarray(grey / np.float32(255)).save(tmp_path / "float.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.pgm")
    Image.fromarray(np.dstack([grey * ~clear, ~clear * np.uint8(255)])).save(tmp_path / "alpha.png")
    for name in ("._grey.PNG", "Thumbs.db", "labels.txt"):
        (tmp_path / name).write_text("litter")
    result = read_paths([tmp_path])
    assert [each.image.tolist() for each in result.samples] == [np.dstack([grey] * 3).tolist()] * 9
    assert result.notes == [f"Not read as samples: {tmp_path.name}/labels.txt."]


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(
    ("values", "code", "channels"),
    [
        ((TONE * 128 + 128).round().astype("u1"), 1, 1),
        ((TONE * 2**15).astype("<i2"), 1, 1),
        ((TONE * 2**31).astype("<i4").view("u1").reshape(-1, 4)[:, 1:], 1, 1),
        ((TONE * 2**31).astype("<i4"), 1, 1),
        (TONE.astype("<f4"), 3, 1),
        (np.stack([TONE + 0.1, TONE - 0.1], axis=1).ravel(), 3, 2),
    ],
)
def test_every_kind_of_wav_gives_the_same_audio(read, values, code, channels, extensible):
    audio = read("a.WAV", wav(values, code, channels, 44100, extensible)).samples[0].audio
    assert (audio.rate, audio.wave.dtype) == (44100, np.float32)
    np.testing.assert_allclose(audio.wave, TONE, atol=1 / 250 if values.dtype == "u1" and values.ndim == 1 else 1e-4)


@pytest.mark.parametrize(
    ("name", "container", "codec"),
    [
        ("a.flac", "FLAC", None),
        ("a.mp3", "MP3", None),
        ("a.ogg", "OGG", "VORBIS"),
        ("a.opus", "OGG", "OPUS"),
        ("a.aiff", "AIFF", None),
        ("a.wav", "WAV", "ULAW"),
        ("a.wav", "RF64", None),
    ],
)
def test_other_audio_formats_give_the_same_tone(read, name, container, codec):
    tone = 0.5 * np.sin(np.arange(8000) / 5)
    audio = read(name, saved(soundfile.write, tone, 16000, codec, format=container)).samples[0].audio
    assert (audio.rate, len(audio.wave)) == (16000, len(tone))
    assert np.sqrt(np.mean((audio.wave - tone) ** 2)) < 0.03


@QUICK
@given(st.lists(st.integers(-(2**15), 2**15 - 1), min_size=1))
def test_wav_agrees_with_the_standard_library(read, values):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.array(values, "<i2").tobytes())
    assert (read("a.wav", buffer.getvalue()).samples[0].audio.wave * 2**15).tolist() == values


@QUICK
@given(
    st.lists(st.text(' ab,;|\t"\né東\u2028').map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_comes_back_as_written(read, texts, delimiter, encoding):
    # Such a cell can look like two rows of a file without quoting.
    assume(not any(delimiter == "\t" in text and "\n" in text for text in texts))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    assert [each.text for each in read("a.csv", buffer.getvalue().encode(encoding)).samples] == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE.encode("utf-16")),
        ("a.jsonl", b'{"text": "a"}\n["b", "c"]'),
        ("a.json", json.dumps([{"x": encoded(saved(np.save, IDS))}]).encode()),
        ("a.npz", saved(np.savez_compressed, x=IDS)),
        ("a.wav", wav(np.ones(4, "<i2"))),
        ("a.png", saved(Image.new("P", (2, 2)).save, "PNG")),
    ],
    ids=["csv", "jsonl", "json", "npz", "wav", "png"],
)
@QUICK
@given(st.data())
def test_a_damaged_file_is_read_or_refused_by_name(read, name, content, data):
    at, junk = data.draw(st.integers(0, len(content))), data.draw(st.binary(max_size=3))
    try:
        assert read(name, content[:at] + junk + content[at + data.draw(st.sampled_from([len(junk), 999])) :]).samples
    except OnnxproofError as error:
        assert name in str(error)
