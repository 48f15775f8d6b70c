import pytest

from onnxproof.core.text import printable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[2Jname", r"\x1b[2Jname"),
        ("a\r\nb\t", r"a\r\nb\t"),
        ("\x7f\x9b", r"\x7f\x9b"),
        ("a\u202eb\u2066\u200b\u2028", r"a\u202eb\u2066\u200b\u2028"),
        ("\udcff", r"\udcff"),
    ],
)
def test_hidden_characters_become_escapes(text, shown):
    assert printable(text) == shown


@pytest.mark.parametrize("text", ["", "größe 出力", r"C:\models\[bold]"])
def test_ordinary_text_is_unchanged(text):
    assert printable(text) == text
