"""The text of a file, in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import re
from pathlib import Path

from onnxproof.cases.readers.intake import MIB, Intake, require_content
from onnxproof.core.errors import OnnxproofError

_MOST_BYTES = 16 * MIB
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile(r"[\x00-\x08]")
_DOS_END = "\x1a"


def read_text(path: Path, intake: Intake) -> str:
    """Lines end in a plain line feed."""
    require_content(path, _MOST_BYTES)
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"{\\rtf")):
        raise OnnxproofError(f"{path} is an archive, a workbook or a document. Save it as plain text or CSV, in UTF-8.")
    encoding = _encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding).count("\n") + 1
        raise OnnxproofError(f"{path}, line {line}, is not valid {encoding}. Save the file as UTF-8.") from error
    # Files that were joined keep a byte order mark at each seam.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).rstrip(_DOS_END)
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise OnnxproofError(f"{path}, line {line}, holds binary data. Save the file as plain text, in UTF-8.")
    if encoding == "cp1252":
        intake.notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
    return text


def _encoding(content: bytes) -> str:
    if marked := next((name for mark, name in _MARKS.items() if content.startswith(mark)), None):
        return marked
    even, odd = content[::2].count(0), content[1::2].count(0)
    if 8 * abs(even - odd) > len(content):
        return "utf-16-be" if even > odd else "utf-16-le"
    # One real UTF-8 sequence makes the other high bytes damage, and not a legacy encoding.
    return "utf-8" if content.isascii() or not content.decode("utf-8", "ignore").isascii() else "cp1252"
