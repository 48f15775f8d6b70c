"""Texts in a column of a CSV or TSV file."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from onnxproof.cases.readers.intake import Intake
from onnxproof.cases.readers.texts import NAMING_ADVICE, add_texts, names_text, read_text, text_columns
from onnxproof.core.errors import OnnxproofError

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_EXCEL_HINT = re.compile(r'\A"?sep=.*', re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    has_title: bool


def read_table(path: Path, name: str, intake: Intake) -> None:
    text = _EXCEL_HINT.sub("", read_text(path, intake))
    header = _find_header(path, text)
    columns = text_columns(header.names, f"{path}, line {header.line}")
    for line, cells in _rows(path, text, header.delimiter):
        if line <= header.line or cells == header.names:  # files that were joined repeat their header
            continue
        if len(cells) > len(header.names):
            raise OnnxproofError(
                f"{path}, line {line}, has {len(cells)} cells, and the header has {len(header.names)}. "
                f"Put quotes around a text that holds {header.delimiter!r}."
            )
        add_texts(path, name, line, [cells[index] if index < len(cells) else "" for index in columns], intake)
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
            f"{path} has no header that names a column of texts: it starts with {start!r}. {NAMING_ADVICE}"
        )
    return max(headers, key=lambda header: len(header.names))


def _header(path: Path, text: str, delimiter: str) -> _Header | None:
    widest_above = 0
    with suppress(OnnxproofError):  # quotes make no sense with the wrong delimiter
        for line, cells in islice(_rows(path, text, delimiter), _MOST_TITLE_ROWS):
            filled = sum(map(bool, cells))
            # Below a row as wide as itself, it is data that happens to hold a word such as "text".
            if names_text(cells) and widest_above < max(filled, 2):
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
