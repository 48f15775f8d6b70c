"""Texts in plain, JSON Lines, CSV and TSV files: their encoding, and which keys or columns hold them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from onnxproof.cases.readers.chats import is_chat, read_messages
from onnxproof.cases.readers.intake import MIB, Intake, require_content
from onnxproof.core.case import ChatSample, TextSample
from onnxproof.core.errors import OnnxproofError, first_line

_MOST_CHARACTERS = 100_000
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
_MOST_BYTES = 16 * MIB
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}
_NOT_TEXT = re.compile(r"[\x00-\x08]")
_DOS_END = "\x1a"
_NUMBERED = (("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("question1", "question2"))
_QUESTIONS = (("question", "context"), ("question", "sentence"), ("query", "passage"), ("query", "document"))
_PAIRS = (*_NUMBERED, *_QUESTIONS, ("premise", "hypothesis"))
_SINGLES = ("text", "sentence", "prompt", "question", "query", "review", "content", "document", "input", "inputs")
_KNOWN = {*_SINGLES, *(name for pair in _PAIRS for name in pair), "textpair"}
_NAMING_ADVICE = "Name the texts `text`, and the second of each pair `text_pair`."
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_EXCEL_HINT = re.compile(r'\A"?sep=.*', re.IGNORECASE)


def read_lines(path: Path, name: str, intake: Intake) -> None:
    for line, text in _lines(path, intake):
        _add_texts(path, name, line, [text], intake)


def read_json_lines(path: Path, name: str, intake: Intake) -> None:
    keys: dict[str, None] = {}
    for line, text in _lines(path, intake):
        where = f"{path}, line {line}"
        record = _record(text, where)
        if is_chat(record):
            messages = read_messages(record, path.parent, where, intake, partial(_usable, path, line))
            intake.add(path, ChatSample(f"{name}:{line}", messages))
            continue
        if isinstance(record, dict):
            chosen = [list(record)[index] for index in _text_columns(list(record), where)]
            keys[" and ".join(chosen)] = None
            record = [record[key] for key in chosen]
        texts: list[Any] = record if isinstance(record, list) else [record]
        if len(texts) not in (1, 2) or not all(isinstance(each, str) for each in texts):
            raise OnnxproofError(f'{where}, holds neither a text nor a pair of texts. Write {{"text": "..."}}.')
        _add_texts(path, name, line, texts, intake)
    if keys:
        intake.notes.append(f"The texts of {name} are those under {', or '.join(keys)}.")


def _add_texts(path: Path, name: str, line: int, texts: Sequence[str], intake: Intake) -> None:
    """One text, or the two of a pair."""
    first, *second = texts = [_usable(path, line, text.strip()) for text in texts]
    if not all(texts):
        raise OnnxproofError(f"{path}, line {line}, has an empty text. Fill it in, or remove that line.")
    intake.add(path, TextSample(name, line, first, second[0] if second else None))


def _usable(path: Path, line: int, text: str) -> str:
    if len(text) > _MOST_CHARACTERS:
        raise OnnxproofError(f"{path}, line {line}, has a text of over {_MOST_CHARACTERS:,} characters. Shorten it.")
    if _HALF_A_CHARACTER.search(text):
        raise OnnxproofError(f"{path}, line {line}, has half of a character, such as a cut emoji. Remove it.")
    return text


def _lines(path: Path, intake: Intake) -> Iterator[tuple[int, str]]:
    for line, text in enumerate(read_text(path, intake).split("\n"), 1):
        if stripped := text.strip():
            yield line, stripped


def _record(text: str, where: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else first_line(error, 80)
        raise OnnxproofError(f"{where}, is not valid JSON ({cause}). Put one whole record on each line.") from error


def read_text(path: Path, intake: Intake) -> str:
    """The text of a file, in whichever encoding an editor or a spreadsheet saved it, with plain line feeds."""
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


def _text_columns(names: Sequence[str], where: str) -> list[int]:
    """The position of the text, and for pairs that of the second text."""
    plain = [_plain(name) for name in names]
    found = sorted(name for name in plain if name in _KNOWN)
    choices: list[tuple[str, ...]] = [each for each in (*_PAIRS, *zip(_SINGLES)) if sorted(each) == found]
    if found.count("text") == 1 and found.count("textpair") <= 1:
        choices = [("text", "textpair") if "textpair" in found else ("text",)]
    if not choices:
        shown = ", ".join(name.strip()[:30] for name in names[:12])
        raise OnnxproofError(f"{where}: it is not clear which of these is the text: {shown}. {_NAMING_ADVICE}")
    return [plain.index(name) for name in choices[0]]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    has_title: bool


def read_table(path: Path, name: str, intake: Intake) -> None:
    text = _EXCEL_HINT.sub("", read_text(path, intake))
    header = _find_header(path, text)
    columns = _text_columns(header.names, f"{path}, line {header.line}")
    for line, cells in _rows(path, text, header.delimiter):
        if line <= header.line or cells == header.names:  # files that were joined repeat their header
            continue
        if len(cells) > len(header.names):
            raise OnnxproofError(
                f"{path}, line {line}, has {len(cells)} cells, and the header has {len(header.names)}. "
                f"Put quotes around a text that holds {header.delimiter!r}."
            )
        _add_texts(path, name, line, [cells[index] if index < len(cells) else "" for index in columns], intake)
    title = f", below the header in line {header.line}" if header.has_title else ""
    chosen = " and ".join(header.names[index] for index in columns)
    intake.notes.append(f"The texts of {name} are those under {chosen}{title}.")


def _find_header(path: Path, text: str) -> _Header:
    """The header, under the delimiter that splits it into most names, which the texts below cannot upset."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    headers = [header for each in dict.fromkeys(usual + _DELIMITERS) if (header := _header(path, text, each))]
    if not headers:
        start = text.strip().partition("\n")[0][:60]
        raise OnnxproofError(
            f"{path} has no header that names a column of texts: it starts with {start!r}. {_NAMING_ADVICE}"
        )
    return max(headers, key=lambda header: len(header.names))


def _header(path: Path, text: str, delimiter: str) -> _Header | None:
    widest_above = 0
    with suppress(OnnxproofError):  # quotes make no sense with the wrong delimiter
        for line, cells in islice(_rows(path, text, delimiter), _MOST_TITLE_ROWS):
            filled = sum(map(bool, cells))
            # Below a row as wide as itself, it is data that happens to hold a word such as "text".
            if any(_plain(cell) in _KNOWN for cell in cells) and widest_above < max(filled, 2):
                return _Header(delimiter, line, cells, has_title=widest_above > 0)
            widest_above = max(widest_above, filled)
    return None


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, without its empty last cells, and the line where it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise OnnxproofError(
            f"{path}, line {line}, has a quote that is not closed at the end of its cell ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from error
