"""Text files in any encoding that we read, and the texts of plain and JSON Lines files."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import chardet

from onnxproof.cases.readers.chats import is_chat, read_messages
from onnxproof.cases.readers.columns import text_columns
from onnxproof.cases.readers.intake import MIB, Intake, require_content
from onnxproof.core.case import ChatSample, TextSample
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.text import some_of

_MOST_CHARACTERS = 100_000
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
_MOST_BYTES = 16 * MIB
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", *_WIDE, "cp1252")
_NOT_TEXT = re.compile(r"[\x00-\x08]")
_DOS_END = "\x1a"


def read_lines(path: Path, name: str, intake: Intake) -> None:
    for line, text in _lines(path, intake):
        add_texts(path, name, line, [text], intake)
    if intake.columns:
        intake.notes.append(f"{name} has no columns, so --column does not apply to it.")


def read_json_lines(path: Path, name: str, intake: Intake) -> None:
    keys: dict[str, None] = {}
    empty = []
    for line, text in _lines(path, intake):
        where = f"{path}, line {line}"
        record = _record(text, where)
        if isinstance(record, dict) and (intake.columns or not is_chat(record)):
            chosen = [list(record)[index] for index in text_columns(list(record), intake.columns, where)]
            keys[" and ".join(chosen)] = None
            values = ["" if record[key] is None else record[key] for key in chosen]
            record = record | {"messages": values[0]} if len(values) == 1 and is_chat(values[0]) else values
        if is_chat(record):
            messages = read_messages(record, path.parent, where, intake, partial(_usable, path, line))
            intake.add(path, ChatSample(f"{name}:{line}", messages))
            continue
        texts: list[Any] = record if isinstance(record, list) else [record]
        if len(texts) not in (1, 2) or not all(isinstance(each, str) for each in texts):
            raise OnnxproofError(f'{where}, holds neither a text nor a pair of texts. Write {{"text": "..."}}.')
        if not add_texts(path, name, line, texts, intake):
            empty.append(line)
    note_empty(name, empty, intake)
    if keys:
        intake.notes.append(f"The texts of {name} are those under {', or '.join(keys)}.")


def add_texts(path: Path, name: str, line: int, texts: Sequence[str], intake: Intake) -> bool:
    """One text, or the two of a pair. False if either is empty, so that nothing was added."""
    first, *second = texts = [_usable(path, line, text.strip()) for text in texts]
    if all(texts):
        intake.add(path, TextSample(name, line, first, second[0] if second else None))
    return all(texts)


def note_empty(name: str, lines: Sequence[int], intake: Intake) -> None:
    if lines:
        intake.notes.append(f"Left out for an empty text: {some_of(f'{name}:{line}' for line in lines)}.")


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
    # It names none for binary data, which is refused below.
    found = chardet.detect(content, max_bytes=len(content), include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"] or "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise OnnxproofError(f"{path}, line {line}, is not valid {encoding}. Save the file as UTF-8.") from error
    # Files that were joined keep a byte order mark at each seam.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).rstrip(_DOS_END)
    if binary := _NOT_TEXT.search(text):
        line = text.count("\n", 0, binary.start()) + 1
        raise OnnxproofError(f"{path}, line {line}, holds binary data. Save the file as plain text, in UTF-8.")
    if encoding == "cp1252":
        intake.notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
    return text
